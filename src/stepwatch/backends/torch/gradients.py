"""The step's one norm pass, and the clipping that shares it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.api.health import Vitals
from stepwatch.api.host import Statistic
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.utils.errors import ConfigError, unknown

_NAMES = ("grad_norm",)


class ShardedNorms:
    """One step's measurement. `parts` is summed over all ranks and given to `combine`.

    It holds each parameter's squared local norm, then whether it has a gradient here, then the
    gradients that are still partial sums: their norm can only be taken after adding them up.
    Whatever several ranks hold alike is divided by their number, so that it counts once.
    """

    def __init__(
        self, parameters: Parameters, fsdp1_shards: Mapping[Tensor, int], world_size: int
    ) -> None:
        self._names = parameters.names
        self._partial_sizes: dict[int, int] = {}
        count = len(self._names)
        shards, weights, partials = {}, [], []
        present = [0.0] * count
        for index, parameter in enumerate(parameters.tensors):
            if parameter.grad is None:
                continue
            present[index] = 1.0
            local, pieces, is_partial = local_piece(parameter.grad, fsdp1_shards.get(parameter, 1))
            if is_partial:
                self._partial_sizes[index] = local.numel()
                partials.append(local.flatten().double() * (pieces / world_size))
            elif local.numel():
                shards[index] = local
                weights.append(pieces / world_size)

        device = parameters.tensors[0].device
        parts = torch.tensor([0.0] * count + present, dtype=torch.float64, device=device)
        if shards:
            squares = mixed_norms(list(shards.values())).to(device, torch.float64).square()
            parts[list(shards)] = squares * squares.new_tensor(weights)
        self.parts = torch.cat([parts, *partials])

    def combine(self, sums: Sequence[float]) -> Statistic | None:
        count = len(self._names)
        squares = {index: sums[index] for index in range(count) if sums[count + index]}
        start = 2 * count
        for index, size in self._partial_sizes.items():
            squares[index] = sum(value * value for value in sums[start : start + size])
            start += size
        if not squares:
            return None
        squared = torch.tensor(list(squares.values()), dtype=torch.float64, device="cpu")
        names = tuple(self._names[index] for index in squares)
        return Statistic(names, squared.sqrt(), squared.sum().sqrt())


class TorchStatistics:
    """Replicated gradients are measured when first asked for; sharded ones on every step."""

    def __init__(self, parameters: Parameters, world_size: int) -> None:
        self.clip_norm: float | None = math.inf
        self.host_takes_norm = False
        """Whether the host will ask for `exact_total` instead of measuring for itself."""
        self.loss_scale: Tensor | None = None
        """What the gradients are still multiplied by, if the host has not unscaled them."""
        self.parameters = parameters
        self._world_size = world_size
        self._fsdp1_shards = wrappers.fsdp1_shard_counts(parameters.model)
        self._is_sharded = bool(self._fsdp1_shards) or any(
            wrappers.is_dtensor(tensor) for tensor in parameters.tensors
        )
        self._sharded: ShardedNorms | None = None
        self._is_measured = False
        self._is_exact = False
        self._norm: Statistic | None = None

    @property
    def pays_for_clipping(self) -> bool:
        return self.host_takes_norm and self._is_exact

    def begin(self) -> Tensor | None:
        self.parameters.refresh()
        self._is_measured = self._is_exact = False
        if self._is_sharded:
            with torch.no_grad():
                self._sharded = ShardedNorms(self.parameters, self._fsdp1_shards, self._world_size)
            if self._world_size > 1:
                return self._sharded.parts
            self.combine(self._sharded.parts.tolist())
        elif self.host_takes_norm:
            self._measure(only_if_exact=True)
        return None

    def combine(self, sums: Sequence[float]) -> None:
        assert self._sharded is not None
        self._keep(self._sharded.combine(sums))

    def get(self, name: str) -> Statistic | None:
        if name not in _NAMES:
            raise ConfigError(unknown("statistic", name, _NAMES))
        if not self._is_measured:
            self._measure()
        return self._norm

    def exact_total(self) -> Tensor | None:
        """The total norm, if it is bit for bit what `clip_grad_norm_` would compute."""
        return self._norm.total if self._is_exact and self._norm else None

    def clip_by_shared_norm(self, max_norm: float, vitals: Vitals | None) -> bool:
        """Clip to the very bits that torch would. False if that needs a norm of torch's own."""
        total = self.exact_total()
        if total is None:
            return False
        # Well under the limit, torch's pass over all gradients multiplies them by exactly 1.
        if vitals and vitals.grad_norm is not None and vitals.grad_norm + 1e-6 < 0.999 * max_norm:
            return True
        grads = [grad for each in self.parameters.tensors if (grad := each.grad) is not None]
        if grads:
            with torch.no_grad():
                torch._foreach_mul_(grads, (max_norm / (total + 1e-6)).clamp_(max=1.0))
        return True

    def clip(self, max_norm: float, vitals: Vitals | None) -> None:
        """As torch would, and sensibly where torch cannot."""
        if self.clip_by_shared_norm(max_norm, vitals):
            return
        tensors = self.parameters.tensors
        fsdp1 = next(filter(wrappers.is_fsdp1, wrappers.layers(self.parameters.model)), None)
        grads = [tensor.grad for tensor in tensors if tensor.grad is not None]
        if fsdp1 is not None:
            fsdp1.clip_grad_norm_(max_norm)
        elif not self._fsdp1_shards and _torch_can_clip(grads):
            torch.nn.utils.clip_grad_norm_(tensors, max_norm)
        elif norm := self.get("grad_norm"):
            factor = (max_norm / (norm.total + 1e-6)).clamp(max=1.0)
            with torch.no_grad():
                for grad in grads:
                    _multiply(grad, factor)

    @torch.no_grad()
    def _measure(self, only_if_exact: bool = False) -> None:
        names = self.parameters.names
        found = [tensor.grad for tensor in self.parameters.tensors]
        grads = [grad for grad in found if grad is not None]
        is_uniform = are_alike(grads)
        self._is_exact = is_uniform and self.loss_scale is None
        if only_if_exact and not self._is_exact:
            return
        if not grads:
            self._keep(None)
            return
        if len(grads) < len(names):
            names = tuple(name for name, grad in zip(names, found, strict=True) if grad is not None)
        values = alike_norms(grads) if is_uniform else mixed_norms(grads)
        self._keep(Statistic(names, values, torch.linalg.vector_norm(values, 2.0)))

    def _keep(self, norm: Statistic | None) -> None:
        if norm is not None and self.loss_scale is not None:
            scale = self.loss_scale.to(norm.values.device)
            norm = Statistic(norm.names, norm.values / scale, norm.total / scale)
        self._norm, self._is_measured = norm, True


def _torch_can_clip(grads: Sequence[Any]) -> bool:
    meshes = {grad.device_mesh if wrappers.is_dtensor(grad) else None for grad in grads}
    return len(meshes) == 1 and all(
        grad.layout is torch.strided and grad.dtype.itemsize > 1 for grad in grads
    )


def _multiply(grad: Any, factor: Tensor) -> None:
    local = weights.local(grad)
    factor = factor.to(local.device)
    if local.dtype.itemsize == 1:
        local.copy_(local.float() * factor)
    else:
        (local._values() if local.is_sparse else elements(local)).mul_(factor)


_LARGE = 1 << 16
_FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether all are plain, dense and of one device and full-precision dtype.

    `norms` then does the very arithmetic of `clip_grad_norm_`, which can use its result.
    """
    kinds = {(type(tensor), tensor.layout, tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) != 1:
        return False
    ((cls, layout, dtype, _),) = kinds
    return cls is Tensor and layout is torch.strided and dtype in _FULL_PRECISION


def alike_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2.0))


def mixed_norms(tensors: Sequence[Tensor]) -> Tensor:
    """The norm of each, in at least float32: half precision would overflow or round."""
    dense = [elements(tensor) for tensor in tensors]
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(dense):
        groups[tensor.device, tensor.dtype].append(index)

    norms: dict[int, Tensor] = {}
    for (device, dtype), indices in groups.items():
        members = [dense[index] for index in indices]
        wide = torch.complex64 if dtype.is_complex else torch.float32
        if dtype in _FULL_PRECISION:
            wide = dtype
        elif dtype.itemsize == 1:  # float8, for which torch has no norm
            members = [member.to(wide) for member in members]
        if all(type(member) is Tensor for member in members):
            found = torch._foreach_norm(members, 2.0, dtype=wide)
        else:
            found = tuple(torch.linalg.vector_norm(member, dtype=wide) for member in members)
        if device != dense[0].device:
            found = torch.stack(found).to(dense[0].device).unbind()
        norms.update(zip(indices, found, strict=True))
    return torch.stack([norms[index] for index in range(len(dense))])


def elements(tensor: Tensor) -> Tensor:
    """A dense tensor with the same non-zero elements."""
    if tensor.is_sparse:
        # An index may stand several times, and its values add up before they are squared.
        return tensor.coalesce().values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if tensor.layout is torch.strided and not tensor.is_nested else tensor.values()


def accurate_norms(tensors: Sequence[Tensor]) -> Tensor:
    """As `mixed_norms`, where nothing has to match torch's clipping.

    On a CPU torch adds up in float32, and is a percent off at tens of millions of elements.
    """
    if not any(each.is_cpu and each.numel() > _LARGE for each in tensors):
        return mixed_norms(tensors)
    parts = [mixed_norms(elements(each).reshape(-1).split(_LARGE)).double() for each in tensors]
    return torch.stack([torch.linalg.vector_norm(each).to(parts[0].device) for each in parts])


def local_piece(grad: Any, fsdp1_shards: int) -> tuple[Tensor, int, bool]:
    """This rank's piece, how many pieces make the whole, and whether pieces are to be added."""
    if not wrappers.is_dtensor(grad):
        return grad, fsdp1_shards, False
    kinds = {_kind(placement) for placement in grad.placements}
    if "other" in kinds or kinds >= {"partial", "shard"}:
        # No sum of local values gives this norm. Rare, and worth a collective of its own.
        return grad.full_tensor(), 1, False
    sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)
    pieces = math.prod(size for size, placement in sizes if not placement.is_replicate())
    return grad.to_local(), pieces, "partial" in kinds


def _kind(placement: Any) -> str:
    if placement.is_partial():
        return "partial" if placement.reduce_op == "sum" else "other"
    return "replica" if placement.is_replicate() else "shard"
