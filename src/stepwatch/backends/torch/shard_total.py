"""torch's total norm of DTensor gradients, bit for bit, without its slow dispatch for each one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.norms import alike_norms, are_alike


@torch.no_grad()
def alike_shards(grads: Sequence[Any]) -> list[Tensor]:
    """Return the local tensors if all gradients are sharded in one way, as FSDP2's are."""
    if len(set(map(type, grads))) != 1 or not wrappers.is_dtensor(grads[0]):
        return []
    mesh, placements = grads[0].device_mesh, grads[0].placements
    sharding = [(each.device_mesh, each.placements) for each in grads]
    if sharding.count((mesh, placements)) < len(grads) or any(e.is_partial() for e in placements):
        return []
    shards = [each.to_local() for each in grads]
    return shards if are_alike(shards) and shards[0].device.type == mesh.device_type else []


class ShardTotal:
    """Stacks the norms of the local shards, and has DTensor add them up over the ranks."""

    def __init__(self) -> None:
        self._of_norms: dict[object, Any] = {}
        """By the gradients' placements, those that torch gives their stacked norms."""

    @torch.no_grad()
    def of(self, grads: list[Any], shards: list[Tensor]) -> Tensor:
        """`shards` is what `alike_shards` has returned. Call it on all ranks."""
        first = grads[0]
        placements = self._of_norms.get(first.placements, ())
        norms: Any
        if placements and all(map(_keeps_local_norms, first.placements, placements)):
            norms = first.from_local(alike_norms(shards), first.device_mesh, placements)
        else:
            norms = alike_norms(grads)
            self._of_norms[first.placements] = norms.placements
        total: Tensor = torch.linalg.vector_norm(norms, 2.0).full_tensor()
        return total


def _keeps_local_norms(of_gradient: Any, of_norms: Any) -> bool:
    """Whether each rank still holds its own shards' norms. That depends on torch's version."""
    if of_gradient.is_replicate():
        return bool(of_norms.is_replicate())
    return getattr(of_norms, "norm_type", None) == 2
