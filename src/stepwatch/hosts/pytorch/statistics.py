"""The step's one norm pass, and the clipping that shares it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.core.errors import ConfigError, unknown
from stepwatch.core.health import Vitals
from stepwatch.core.host import Statistic
from stepwatch.hosts.pytorch import norms, sharding, weights, wrappers
from stepwatch.hosts.pytorch.parameters import Parameters
from stepwatch.hosts.pytorch.sharded_norms import ShardedNorms

_NAMES = ("grad_norm",)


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
        self._fsdp1_shards = sharding.fsdp1_shard_counts(parameters.model)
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
        are_alike = norms.are_alike(grads)
        self._is_exact = are_alike and self.loss_scale is None
        if only_if_exact and not self._is_exact:
            return
        if not grads:
            self._keep(None)
            return
        if len(grads) < len(names):
            names = tuple(name for name, grad in zip(names, found, strict=True) if grad is not None)
        values = norms.alike_norms(grads) if are_alike else norms.mixed_norms(grads)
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
        (local._values() if local.is_sparse else norms.elements(local)).mul_(factor)
