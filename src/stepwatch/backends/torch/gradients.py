"""Gradient norms: one pass per step, shared by monitors, guards and clipping."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from stepwatch.api.host import Ranks, Statistic
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.utils.errors import ConfigError, unknown

_NAMES = ("grad_norm",)
_LARGE = 1 << 16
_FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Layout:
    """Says which part of each gradient this rank holds, under torch's own kinds of sharding."""

    def __init__(self, model: nn.Module, world_size: int, stages: int = 1) -> None:
        self.names: Sequence[str] | None = None
        """Every rank's parameters, if the ranks hold different ones."""
        self.fsdp1_shards = wrappers.fsdp1_shard_counts(model)
        self._ranks = world_size // stages

    @property
    def is_torchs(self) -> bool:
        """Whether torch's `clip_grad_norm_` sees the whole norm."""
        return not self.fsdp1_shards and self.names is None

    def piece(self, parameter: Tensor) -> tuple[Tensor, float, bool] | None:
        """Return the piece, this rank's share in it, and whether it is a partial sum."""
        grad: Any = parameter.grad
        if grad is None:
            return None
        local, pieces, is_partial = local_piece(grad, self.fsdp1_shards.get(parameter, 1))
        if is_partial and self.names is not None:  # The other stages have no place for it.
            local, pieces, is_partial = grad.full_tensor(), 1, False
        return local, pieces / self._ranks, is_partial


class ShardedNorms:
    """One step's norms of sharded gradients. Sum `parts` over all ranks and pass it to `combine`.

    `parts` holds each parameter's squared local norm, then a flag for whether it has a gradient on
    this rank, then the gradients that are partial sums, whose norm can only be taken after they are
    added up. A value that several ranks hold is divided by their number, so that it counts once.
    """

    def __init__(self, parameters: Parameters, layout: Layout) -> None:
        self._names = layout.names or parameters.names
        self._partial_sizes: dict[int, int] = {}
        count = len(self._names)
        shards, weights, partials = {}, [], []
        present = [0.0] * count
        places = {name: index for index, name in enumerate(self._names)}
        for name, parameter in zip(parameters.names, parameters.tensors, strict=True):
            if (piece := layout.piece(parameter)) is None:
                continue
            index, (local, share, is_partial) = places[name], piece
            present[index] = 1.0
            if is_partial:
                self._partial_sizes[index] = local.numel()
                partials.append(local.flatten().double() * share)
            elif local.numel():
                shards[index] = local
                weights.append(share)

        device = parameters.tensors[0].device
        parts = _constant((0.0,) * count + tuple(present), torch.float64, device)
        if shards:
            squares = mixed_norms(list(shards.values())).to(device, torch.float64).square()
            squares *= _constant(tuple(weights), torch.float64, device)
            parts = parts.index_copy(0, _constant(tuple(shards), torch.long, device), squares)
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


@functools.lru_cache(16)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Making a tensor on a GPU from a list waits for that GPU, so it is not done in every step."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


class Gradients:
    """Measures the gradients, and never changes them.

    Replicated gradients are measured when first asked for, and sharded ones on every step.
    """

    def __init__(
        self, parameters: Parameters, world_size: int, layout: Layout | None = None
    ) -> None:
        self.clip_norm: float | None = math.inf
        self.edited_norm: Tensor | float | None = None
        self.parameters = parameters
        self.layout = layout or Layout(parameters.model, world_size)
        self._world_size = world_size
        self.is_sharded = not self.layout.is_torchs or any(
            wrappers.is_dtensor(tensor) for tensor in parameters.tensors
        )
        self._sharded: ShardedNorms | None = None
        self._loss_scale: Tensor | None = None
        self._is_shared = self._is_measured = self._is_exact = self.is_ahead = False
        self._norm: Statistic | None = None
        self._measured_ids: list[int] = []

    def expect(
        self, *, clip_norm: float | None, loss_scale: Tensor | None, is_shared: bool
    ) -> None:
        """Describe this step's gradients, before they are measured.

        `loss_scale` is the factor that they are still scaled by. `is_shared` means that clipping
        will use `exact_total` instead of measuring again.
        """
        self.clip_norm, self._is_shared = clip_norm, is_shared
        if not self.is_ahead:
            self._loss_scale = loss_scale

    @property
    def pays_for_clipping(self) -> bool:
        return self._is_shared and self._is_exact

    @property
    def is_scaled(self) -> bool:
        return self._loss_scale is not None

    @property
    def count(self) -> int:
        """The number of parameters that have a gradient."""
        if self.is_ahead and not self.is_sharded:
            return len(self._norm.names) if self._norm else 0
        return sum(each.grad is not None for each in self.parameters.tensors)

    def measure_ahead(self, loss_scale: Tensor | None) -> None:
        """Measure now for the next `begin`. Clear `is_ahead` if a backward pass comes between."""
        self.parameters.refresh()
        self._loss_scale, self.is_ahead = loss_scale, True
        if self.is_sharded:
            self._is_exact, self._sharded = False, self._measure_shards()
        else:
            self._measure()

    def begin(self) -> Tensor | None:
        was_ahead, self.is_ahead = self.is_ahead, False
        self.edited_norm = None
        if not was_ahead:
            self.parameters.refresh()
            self._is_measured = self._is_exact = False
            if self.is_sharded:
                self._sharded = self._measure_shards()
            elif self._is_shared:
                self._measure(only_if_exact=True)
        return self._sharded.parts if self._sharded else None

    def are_measured_alike(self, grads: Sequence[Tensor]) -> bool:
        """Whether these are the very gradients that `measure_ahead` has found to be of one kind."""
        return self.is_ahead and self._is_exact and list(map(id, grads)) == self._measured_ids

    def total_of(self, grads: Sequence[Tensor]) -> Tensor | None:
        """Return what `get_total_norm` would, if `measure_ahead` has measured each of these."""
        if not (self.is_ahead and self._is_exact and self._norm and grads):
            return None
        ids = list(map(id, grads))
        if ids == self._measured_ids:
            total: Tensor = self._norm.total.clone()
            return total
        places = {each: place for place, each in enumerate(self._measured_ids)}
        if not places.keys() >= set(ids):
            return None
        norms = self._norm.values[[places[each] for each in ids]]
        return cast(Tensor, torch.linalg.vector_norm(norms, 2.0))

    def has_changed(self, loss_scale: Tensor | None) -> bool:
        """Whether the gradients differ from those measured ahead. It waits for the device."""
        if self.is_sharded or self._norm is None:
            return False
        now = Gradients(self.parameters, self._world_size, self.layout)
        now.measure_ahead(loss_scale)
        before, after = self._norm.total, now._norm.total if now._norm else None
        return after is None or bool(before.isfinite() & ~torch.isclose(after, before, 1e-4, 0))

    def forget_if_repaired(self) -> bool:
        """Drop a non-finite measurement if the loop has since replaced those values."""
        if not self.is_ahead:
            return False
        measured = self._sharded.parts if self._sharded else self._norm and self._norm.total
        if measured is None or measured.isfinite().all():
            return False
        grads = [weights.local(p.grad) for p in self.parameters.tensors if p.grad is not None]
        self.is_ahead = not (grads and mixed_norms(grads).isfinite().all())
        return not self.is_ahead

    def before_clipping(self, max_norm: float, *, may_be_edited: bool) -> None:
        """Measure again if a hook may have edited the gradients since they were measured."""
        self.clip_norm = max_norm if self._loss_scale is None else None
        if not may_be_edited:
            return
        if self._sharded is None:
            self._measure()
            self.edited_norm = self._norm.total if self._norm else 0.0
        else:
            # The new global norm would take a second collective, so it stays unknown.
            before, now = self._sharded.parts, self._measure_shards().parts
            if before.shape != now.shape or not torch.allclose(before, now, 0, 0, equal_nan=True):
                self.clip_norm = None

    def combine(self, sums: Sequence[float]) -> None:
        assert self._sharded is not None
        self._keep(self._sharded.combine(sums))

    def get(self, name: str) -> Statistic | None:
        if name not in _NAMES:
            raise ConfigError(unknown("statistic", name, _NAMES))
        if not self._is_measured:
            self._measure()
        return self._norm

    def current_norm(self, ranks: Ranks, *, is_stale: bool) -> Statistic | None:
        """Return the norm after `before_clipping`. Stale sharded gradients cost a collective."""
        if is_stale and self._sharded:
            self._sharded = self._measure_shards()
            self.combine(ranks.sum([], [self._sharded.parts]))
        return self.get("grad_norm")

    def exact_total(self) -> Tensor | None:
        """Return the total norm if clipping can use it, because it equals torch's bit for bit."""
        return self._norm.total if self.pays_for_clipping and self._norm else None

    @torch.no_grad()
    def _measure_shards(self) -> ShardedNorms:
        return ShardedNorms(self.parameters, self.layout)

    @torch.no_grad()
    def _measure(self, only_if_exact: bool = False) -> None:
        names = self.parameters.names
        found = [tensor.grad for tensor in self.parameters.tensors]
        grads = [grad for grad in found if grad is not None]
        is_uniform = are_alike(grads)
        self._is_exact = is_uniform and self._loss_scale is None
        if only_if_exact and not self._is_exact:
            return
        if not grads:
            self._keep(None)
            return
        if len(grads) < len(names):
            names = tuple(name for name, grad in zip(names, found, strict=True) if grad is not None)
        if self.is_ahead:
            self._measured_ids = list(map(id, grads))
        values = alike_norms(grads) if is_uniform else mixed_norms(grads)
        self._keep(Statistic(names, values, torch.linalg.vector_norm(values, 2.0)))

    def _keep(self, norm: Statistic | None) -> None:
        if norm is not None and self._loss_scale is not None:
            scale = self._loss_scale.to(norm.values.device)
            norm = Statistic(norm.names, norm.values / scale, norm.total / scale)
        self._norm, self._is_measured = norm, True


def are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether all tensors are plain and dense, with one device and one full-precision dtype.

    `alike_norms` then does the same arithmetic as `clip_grad_norm_`, so clipping can use its
    result.
    """
    kinds = {(type(tensor), tensor.layout, tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) != 1:
        return False
    ((cls, layout, dtype, _),) = kinds
    return cls is Tensor and layout is torch.strided and dtype in _FULL_PRECISION


def alike_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2.0))


def mixed_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's norm in at least float32, as half precision would overflow or round."""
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
    """Return a dense tensor with the same non-zero elements."""
    if tensor.is_sparse:
        # An index can occur several times, and its values must be added before they are squared.
        return tensor.coalesce().values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if tensor.layout is torch.strided and not tensor.is_nested else tensor.values()


def accurate_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Like `mixed_norms`, but more accurate, for norms that need not match torch's clipping.

    On a CPU, torch sums in float32 and is about 1% off at tens of millions of elements.
    """
    if not any(each.is_cpu and each.numel() > _LARGE for each in tensors):
        return mixed_norms(tensors)
    parts = [mixed_norms(elements(each).reshape(-1).split(_LARGE)).double() for each in tensors]
    return torch.stack([torch.linalg.vector_norm(each).to(parts[0].device) for each in parts])


def local_piece(grad: Any, fsdp1_shards: int) -> tuple[Tensor, int, bool]:
    """Return this rank's piece, the number of distinct pieces, and whether it is a partial sum."""
    if not wrappers.is_dtensor(grad):
        return grad, fsdp1_shards, False
    kinds = {_kind(placement) for placement in grad.placements}
    if "other" in kinds or kinds >= {"partial", "shard"}:
        # Local values cannot give this norm. The case is rare enough for an extra collective.
        return grad.full_tensor(), 1, False
    sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)
    pieces = math.prod(size for size, placement in sizes if not placement.is_replicate())
    return grad.to_local(), pieces, "partial" in kinds


def _kind(placement: Any) -> str:
    if placement.is_partial():
        return "partial" if placement.reduce_op == "sum" else "other"
    return "replica" if placement.is_replicate() else "shard"
