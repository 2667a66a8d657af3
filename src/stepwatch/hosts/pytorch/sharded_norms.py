"""Global norms of sharded gradients, from one sum over the ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.core.host import Statistic
from stepwatch.hosts.pytorch import wrappers
from stepwatch.hosts.pytorch.norms import mixed_norms
from stepwatch.hosts.pytorch.parameters import Parameters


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
