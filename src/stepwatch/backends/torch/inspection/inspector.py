"""The `Inspector` of a torch model."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.api.inspection import Norms
from stepwatch.api.optimization import Statistic
from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.inspection.local_gradients import LocalGradients
from stepwatch.backends.torch.norms import accurate_norms, elements
from stepwatch.backends.torch.precision import TorchPrecision
from stepwatch.backends.torch.sharded_norms import local_piece

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


class TorchInspector:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        ranks: Ranks,
        precision: TorchPrecision,
        *,
        accumulates: bool,
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._ranks = ranks
        self._precision = precision
        self._local = LocalGradients(model, accumulates=accumulates)
        self._local_norms: Statistic | None = None
        self._is_watching = False
        self._before: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}

    def release(self) -> None:
        self._local.release()
        self._before = {}

    def parameter_names(self, *, trainable: bool) -> list[str]:
        return list(self._parameters(trainable=trainable))

    def weight_norms(self, names: Collection[str]) -> Norms | None:
        return self._norms({name: (each, each) for name, each in self._chosen(names).items()})

    def moment_norms(self, names: Collection[str], moment: Literal["m", "v"]) -> Norms | None:
        found = {}
        for name, parameter in self._chosen(names).items():
            for optimizer in self._optimizers:
                state = optimizer.state.get(parameter, {})
                if all(key in state for key in _MOMENTS.values()):
                    found[name] = parameter, state[_MOMENTS[moment]]
        # The squares of second moments can be too small for float32.
        return self._norms(found, is_wide=moment == "v")

    def watch_local_gradients(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._local.watch(self._parameters(trainable=True))

    def local_gradient_norms(self) -> Statistic | None:
        if self._is_watching:  # Otherwise another monitor has asked in this step.
            self._is_watching, self._local_norms = False, None
            if found := self._local.norms():
                names = [name for name, _ in wrappers.named_parameters(self._model)]
                values = _stacked([found[name] for name in names if name in found])
                self._local_norms = _statistic(
                    [name for name in names if name in found], self._precision.unscaled(values)
                )
        return self._local_norms

    def keep_weights(self, owner: object, names: Collection[str]) -> None:
        self._before[id(owner)] = {
            name: (each, weights.local(each.detach()).clone())
            for name, each in self._chosen(names).items()
        }

    @torch.no_grad()
    def update_ratios(self, owner: object) -> Statistic | None:
        before = self._before.pop(id(owner), None)
        if not before:
            return None
        copies = [copy for _, copy in before.values()]
        sizes = accurate_norms(copies)
        changes = accurate_norms([copy.sub_(weights.local(live)) for live, copy in before.values()])
        shares = self._shares([live for live, _ in before.values()])
        if shares is not None:
            squares = torch.stack([sizes, changes]).double().square()
            sums = self._ranks.sum([], [(squares * squares.new_tensor(shares)).flatten()])
            sizes, changes = torch.tensor(sums, dtype=torch.float64).sqrt().view(2, -1)
        return Statistic(tuple(before), torch.where(changes == 0, 0.0, changes / sizes), None)

    @torch.no_grad()
    def stable_ranks(
        self, names: Collection[str], iterations: int | None
    ) -> tuple[Statistic, Statistic] | None:
        kernels = {
            id(module._parameters.get("weight"))
            for module in self._model.modules()
            if isinstance(module, nn.modules.conv._ConvNd)
        }
        labels, pairs = [], []
        parameter: Any
        for name, parameter in self._chosen(names).items():
            if parameter.dim() < 2 or not parameter.numel():
                continue
            whole = parameter.full_tensor() if wrappers.is_dtensor(parameter) else parameter
            if whole.dim() == 3 and id(parameter) not in kernels:
                labels += [f"{name}/expert_{index}" for index in range(len(whole))]
                labels += [f"{name}/expert_{summary}" for summary in ("max", "min", "mean")]
                experts = top_eigenvalue_and_stable_rank(whole, iterations)
                pairs += [*experts, experts.amax(0), experts.amin(0), experts.mean(0)]
            else:
                labels.append(name)
                pairs.append(top_eigenvalue_and_stable_rank(whole.flatten(1), iterations))
        if not labels:
            return None
        tops, ranks = _stacked(pairs).unbind(1)
        return Statistic(tuple(labels), tops, None), Statistic(tuple(labels), ranks, None)

    def _parameters(self, *, trainable: bool) -> dict[str, Tensor]:
        weights.reshard(self._model)
        first_names: dict[Tensor, str] = {}
        for name, parameter in wrappers.named_parameters(self._model):
            if not trainable or (parameter.requires_grad and not nn.parameter.is_lazy(parameter)):
                first_names.setdefault(parameter, name)
        return {name: parameter for parameter, name in first_names.items()}

    def _chosen(self, names: Collection[str]) -> dict[str, Tensor]:
        return {k: each for k, each in self._parameters(trainable=True).items() if k in names}

    def _shares(self, parameters: Sequence[Tensor]) -> list[float] | None:
        """Return this rank's weight for each squared norm in a global sum. `None` if unsharded."""
        cuts = wrappers.fsdp1_shard_counts(self._model)
        pieces = [local_piece(each, cuts.get(each, 1))[1] for each in parameters]
        return None if max(pieces) == 1 else [each / self._ranks.world_size for each in pieces]

    @torch.no_grad()
    def _norms(
        self, found: Mapping[str, tuple[Tensor, Tensor]], *, is_wide: bool = False
    ) -> Norms | None:
        """`found` pairs each tensor with the parameter that has the same sharding."""
        if not found:
            return None
        pieces = [weights.local(tensor) for _, tensor in found.values()]
        if is_wide and not pieces[0].is_mps:
            norms = [
                torch.linalg.vector_norm(
                    elements(each), dtype=torch.promote_types(each.dtype, torch.float64)
                )
                for each in pieces
            ]
            values = _stacked(norms)
        else:
            values = accurate_norms(pieces)
        shares = self._shares([parameter for parameter, _ in found.values()])
        if shares is None:
            return Norms(_statistic(found, values), "none")
        parts = [each * math.sqrt(share) for each, share in zip(values, shares, strict=True)]
        return Norms(_statistic(found, torch.stack(parts)), "norm")


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.to(tensors[0].device) for each in tensors])


def _statistic(names: Collection[str], values: Tensor) -> Statistic:
    return Statistic(tuple(names), values, torch.linalg.vector_norm(values))


def top_eigenvalue_and_stable_rank(matrices: Tensor, iterations: int | None) -> Tensor:
    """Return both values for each matrix in a batch. `iterations=None` is exact."""
    matrices = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mT
    # Row by row, or a CPU would lose digits in the long sum.
    size = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=-1), dim=-1)
    # Normalize, so that nothing overflows or raises. A NaN reaches the result through `size`.
    unit = (matrices / size[..., None, None]).nan_to_num(0.0, 0.0, 0.0)
    if iterations is None:
        top = torch.linalg.eigvalsh(unit @ unit.mH)[..., -1]
    else:
        own = torch.Generator(matrices.device).manual_seed(0)
        vector = torch.empty_like(unit[..., :1]).normal_(generator=own)
        for _ in range(iterations):
            vector = torch.nn.functional.normalize(unit @ (unit.mH @ vector), dim=-2)
        top = torch.linalg.matrix_norm(unit.mH @ vector).square()
    rank = torch.where(size == 0, 0.0, size / size / top)
    return torch.stack([top * size.square(), rank], dim=-1)
