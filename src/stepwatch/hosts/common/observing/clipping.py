"""Follows a loop's own clipping, and shares the one norm pass with it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.observing.held import Held


class ObservedClipping:
    def __init__(
        self,
        engine: Engine,
        helds: Sequence[Held],
        holder_of: Callable[[Tensor], Held | None],
        before_clipping: Callable[[], None],
    ) -> None:
        """`holder_of` returns `None` for a gradient that is none of the run's business."""
        self._engine, self._helds = engine, helds
        self._holder_of, self._before_clipping = holder_of, before_clipping

    def around_norm(
        self,
        measure: Callable[..., Tensor],
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        grads = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        held = self._holder_of(grads[0]) if grads else None
        if held and not held.has_norm:
            held.has_norm = True
            self._before_clipping()
            self._engine.offer_gradients(held.update.turn)
            held.update.measure_ahead()
            is_plain = float(norm_type) == 2 and not error_if_nonfinite and foreach is None
            if is_plain and (total := held.update.gradients.total_of(grads)) is not None:
                return total
        if held and float(norm_type) != 2:
            held.is_edited = True
        return measure(grads, norm_type, error_if_nonfinite, foreach)

    def around_clip(
        self,
        clip: Callable[..., None],
        parameters: Any,
        max_norm: float,
        total_norm: Tensor,
        foreach: bool | None = None,
    ) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        grads = [grad for each in parameters if (grad := each.grad) is not None]
        held = self._holder_of(grads[0]) if grads else None
        if held is None:
            clip(parameters, max_norm, total_norm, foreach)
            return
        if not held.has_norm:
            held.has_norm = True
            held.update.measure_ahead()
        gradients = held.update.gradients
        # torch would first sort the gradients by kind, and measuring has found them all alike.
        if foreach is None and gradients.are_measured_alike(grads):
            held.update.multiply(grads, float(max_norm), total_norm)
        else:
            clip(parameters, max_norm, total_norm, foreach)
        is_whole = len(grads) == gradients.count and not gradients.is_scaled
        is_whole &= gradients.layout.is_torchs
        earlier = held.clip_norm if held.has_been_clipped else math.inf
        held.clip_norm = min(earlier, float(max_norm)) if is_whole and earlier else None
        held.has_been_clipped = True
        for each in self._helds:
            each.mark()

    def limit(self, held: Held) -> float | None:
        """Return the norm that this update was clipped to: infinite for none, `None` if unknown."""
        gradients, precision = held.update.gradients, self._engine.run.host.precision
        if not held.has_been_clipped and gradients.is_ahead and not held.is_edited:
            # Writing to `.grad.data` shows only in the values, and unscaling in the version too.
            is_looked_at = held.updates & (held.updates - 1) == 0
            if held.was_touched() and not (precision and precision.scales_loss):
                held.is_edited = True
            elif is_looked_at:
                held.is_edited = held.update.has_changed_since_ahead()
        if held.is_edited:
            return None
        return held.clip_norm if held.has_been_clipped else math.inf
