"""Gradient norms: one pass per step, shared by monitors, guards and clipping."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.api.host import Ranks, Statistic
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.utils.errors import ConfigError, unknown

_NAMES = ("grad_norm",)
_LARGE = 1 << 16
_FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class ShardedNorms:
    """One step's norms of sharded gradients. Sum `parts` over all ranks and pass it to `combine`.

    `parts` holds each parameter's squared local norm, then a flag for whether it has a gradient on
    this rank, then the gradients that are partial sums, whose norm can only be taken after they are
    added up. A value that several ranks hold is divided by their number, so that it counts once.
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


class Gradients:
    """Measures the gradients, and never changes them.

    Replicated gradients are measured when first asked for, and sharded ones on every step.
    """

    def __init__(self, parameters: Parameters, world_size: int) -> None:
        self.clip_norm: float | None = math.inf
        self.edited_norm: Tensor | float | None = None
        self.parameters = parameters
        self.fsdp1_shards = wrappers.fsdp1_shard_counts(parameters.model)
        self._world_size = world_size
        self._is_sharded = bool(self.fsdp1_shards) or any(
            wrappers.is_dtensor(tensor) for tensor in parameters.tensors
        )
        self._sharded: ShardedNorms | None = None
        self._loss_scale: Tensor | None = None
        self._is_shared = self._is_measured = self._is_exact = False
        self._norm: Statistic | None = None

    def expect(
        self, *, clip_norm: float | None, loss_scale: Tensor | None, is_shared: bool
    ) -> None:
        """Describe this step's gradients, before they are measured.

        `loss_scale` is the factor that they are still scaled by. `is_shared` means that clipping
        will use `exact_total` instead of measuring again.
        """
        self.clip_norm, self._loss_scale, self._is_shared = clip_norm, loss_scale, is_shared

    @property
    def pays_for_clipping(self) -> bool:
        return self._is_shared and self._is_exact

    def begin(self) -> Tensor | None:
        self.parameters.refresh()
        self._is_measured = self._is_exact = False
        self.edited_norm = None
        if self._is_sharded:
            self._sharded = self._measure_shards()
            if self._world_size > 1:
                return self._sharded.parts
            self.combine(self._sharded.parts.tolist())
        elif self._is_shared:
            self._measure(only_if_exact=True)
        return None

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
        return ShardedNorms(self.parameters, self.fsdp1_shards, self._world_size)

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
