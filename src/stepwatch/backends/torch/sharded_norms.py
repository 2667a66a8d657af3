"""The norms of gradients of which each rank holds a part."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.api.optimization import Statistic
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.norms import alike_norms, are_alike, mixed_norms
from stepwatch.backends.torch.parameters import Parameters


class Layout:
    """Says which part of each gradient this rank holds, under torch's own kinds of sharding."""

    def __init__(self, model: nn.Module, world_size: int, stages: int = 1) -> None:
        self.names: Sequence[str] | None = None
        """Every rank's parameters, if the ranks hold different ones."""
        self.fsdp1_shards = wrappers.fsdp1_shard_counts(model)
        self._ranks = world_size // stages
        self._shares: dict[tuple[object, object], float] = {}
        """This rank's share, by mesh and placements, for gradients that are no partial sums."""

    @property
    def is_torchs(self) -> bool:
        """Whether torch's `clip_grad_norm_` sees the whole norm."""
        return not self.fsdp1_shards and self.names is None

    def piece(self, parameter: Tensor) -> tuple[Tensor, float, bool] | None:
        """Return the piece, this rank's share in it, and whether it is a partial sum."""
        grad: Any = parameter.grad
        if grad is None:
            return None
        if type(grad) is not Tensor and wrappers.is_dtensor(grad):
            sharding = grad.device_mesh, grad.placements
            if share := self._shares.get(sharding):
                return grad.to_local(), share, False
            if not any(each.is_partial() for each in grad.placements):
                self._shares[sharding] = local_piece(grad, 1)[1] / self._ranks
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
            pieces = list(shards.values())
            norms = alike_norms(pieces) if are_alike(pieces) else mixed_norms(pieces)
            squares = norms.to(device, torch.float64).square()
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
