"""The verdict on each step, from its loss and gradient norm."""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple

from stepwatch.guards.rules.loss_level import Divergence, LossLevel
from stepwatch.guards.rules.norm_level import NormLevel

NORM_RATIO = 2.9
LOSS_RISE = 0.08
MAX_SPIKES_IN_A_ROW = 16
_ROUTINE_COUNT, _ROUTINE_WITHIN = 10, 1000


class Spike(NamedTuple):
    signal: str
    """`grad_norm` or `loss`."""
    value: float
    usual: float
    limit: float

    @property
    def size(self) -> float:
        """In multiples of what was allowed."""
        return (self.value - self.usual) / (self.limit - self.usual)

    def __str__(self) -> str:
        name = "gradient norm" if self.signal == "grad_norm" else self.signal
        return f"the {name} was {self.value:.4g}, where {self.usual:.4g} is usual"


class Verdict(NamedTuple):
    spike: Spike | None
    divergence: Divergence | None


class Judge:
    """Both rules. It passes over values that are missing or not finite."""

    def __init__(self, norm_ratio: float = NORM_RATIO, loss_rise: float = LOSS_RISE) -> None:
        self.loss = LossLevel(loss_rise)
        self._norm = NormLevel(norm_ratio)
        self._count = self._in_a_row = 0
        self._earlier: deque[list[float]] = deque(maxlen=_ROUTINE_COUNT)
        """When each of the latest runs of spikes began, and its size."""

    def observe(self, step: int, loss: float | None, norm: float | None) -> Verdict:
        spike = divergence = None
        if loss is not None and math.isfinite(loss):
            spike = _spike("loss", loss, self.loss.spike_limit())
            divergence = self.loss.observe(step, loss)
        if norm is not None and math.isfinite(norm):
            spike = _spike("grad_norm", norm, self._norm.spike_limit()) or spike
            self._norm.observe(norm)
        self._count += 1
        self._in_a_row = self._in_a_row + 1 if spike else 0
        if spike and (self._is_routine(spike) or self._in_a_row > MAX_SPIKES_IN_A_ROW):
            spike = None
        return Verdict(spike, divergence)

    def _is_routine(self, spike: Spike) -> bool:
        """What keeps coming back belongs to the data, like a rare task in a mixture."""
        earlier = self._earlier
        is_routine = (
            len(earlier) == _ROUTINE_COUNT
            and self._count - earlier[0][0] <= _ROUTINE_WITHIN
            and spike.size <= 3 * statistics.median(size for _, size in earlier)
        )
        if self._in_a_row == 1:
            earlier.append([self._count, min(spike.size, 1e300)])
        return is_routine

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss": self.loss.state_dict(),
            "norm": self._norm.state_dict(),
            "count": self._count,
            "in_a_row": self._in_a_row,
            "earlier": list(self._earlier),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        self._norm.load_state_dict(state["norm"])
        self._count, self._in_a_row = state["count"], state["in_a_row"]
        self._earlier = deque(state["earlier"], _ROUTINE_COUNT)


def _spike(signal: str, value: float, bounds: tuple[float, float] | None) -> Spike | None:
    return Spike(signal, value, *bounds) if bounds and value > bounds[1] > bounds[0] else None
