"""Gradient norms: one pass per step, shared by monitors, guards and clipping."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from stepwatch.api.optimization import Statistic
from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.norms import alike_norms, are_alike, mixed_norms
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.sharded_norms import Layout, ShardedNorms
from stepwatch.utils.errors import ConfigError, unknown

_NAMES = ("grad_norm",)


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
        self._for_clipping: list[Tensor] | None = None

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
        self.edited_norm = self._for_clipping = None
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

    def take_for_clipping(self) -> list[Tensor] | None:
        """Return the gradients behind `exact_total`. Call it in any case, to free their memory."""
        grads, self._for_clipping = self._for_clipping, None
        return grads

    @torch.no_grad()
    def _measure_shards(self) -> ShardedNorms:
        return ShardedNorms(self.parameters, self.layout)

    def _measure(self, only_if_exact: bool = False) -> None:
        names, tensors = self.parameters.names, self.parameters.tensors
        grads = [grad for tensor in tensors if (grad := tensor.grad) is not None]
        is_uniform = are_alike(grads)
        self._is_exact = is_uniform and self._loss_scale is None
        if only_if_exact and not self._is_exact:
            return
        if not grads:
            self._keep(None)
            return
        if len(grads) < len(names):
            names = tuple(k for k, p in zip(names, tensors, strict=True) if p.grad is not None)
        if self.is_ahead:
            self._measured_ids = list(map(id, grads))
        elif self._is_shared and self._is_exact:
            self._for_clipping = grads
        with torch.set_grad_enabled(False):
            values = alike_norms(grads) if is_uniform else mixed_norms(grads)
        self._keep(Statistic(names, values, torch.linalg.vector_norm(values, 2.0)))

    def _keep(self, norm: Statistic | None) -> None:
        if norm is not None and self._loss_scale is not None:
            scale = self._loss_scale.to(norm.values.device)
            norm = Statistic(norm.names, norm.values / scale, norm.total / scale)
        self._norm, self._is_measured = norm, True
