"""The verdict on each step, from its loss and gradient norm."""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple

from stepwatch.guards.rules.early_rise import EarlyRise
from stepwatch.guards.rules.loss_level import Divergence, LossLevel
from stepwatch.guards.rules.norm_level import NormLevel

NORM_RATIO = 2.9
LOSS_RISE = 0.08
MAX_SPIKES_IN_A_ROW = 16
_ROUTINE_COUNT, _ROUTINE_WITHIN = 10, 1000
_MAX_ROUTINE_SIZE = 5
"""About ten times the usual norm. A larger spike does harm however often it comes."""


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
        self._loss_rise, self._norm_ratio = loss_rise, norm_ratio
        self.loss, self._early = LossLevel(loss_rise), EarlyRise()
        self._norm = NormLevel(norm_ratio)
        self._count = self._in_a_row = 0
        self._earlier: deque[list[float]] = deque(maxlen=_ROUTINE_COUNT)
        """When each of the latest runs of spikes began, and its size."""

    @property
    def raised_since(self) -> int | None:
        return (
            self.loss.raised_since if self._early.raised_since is None else self._early.raised_since
        )

    @property
    def has_diverged(self) -> bool:
        return self._early.raised_since is not None or self.loss.has_diverged

    def rolled_back(self, level_then: float | None = None) -> None:
        """`level_then` is the loss that the restored weights had."""
        if self._early.raised_since is not None:
            self._early = EarlyRise()
        self.loss.rolled_back(level_then)

    def start_afresh(self) -> None:
        """The loss may jump. While the fine rules learn anew, the coarse one has its old level."""
        known = [each for each in (self._early.highest, self.loss.level) if each is not None]
        self._early = EarlyRise(max(known) if known and max(known) > 0 else None)
        self.loss, self._norm = LossLevel(self._loss_rise), NormLevel(self._norm_ratio)

    def observe(
        self, step: int, loss: float | None, norm: float | None, rate: float | None = None
    ) -> Verdict:
        spike = divergence = None
        if loss is not None and math.isfinite(loss):
            spike = _spike("loss", loss, self.loss.spike_limit())
            if not self.loss.has_diverged and (divergence := self._early.observe(step, loss)):
                self.loss = LossLevel(self._loss_rise)  # What it has learned is not normal.
            if self._early.raised_since is None:
                divergence = self.loss.observe(step, loss, rate)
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
            and spike.size
            <= min(3 * statistics.median(size for _, size in earlier), _MAX_ROUTINE_SIZE)
        )
        if self._in_a_row == 1:
            earlier.append([self._count, min(spike.size, 1e300)])
        return is_routine

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss": self.loss.state_dict(),
            "early": self._early.state_dict(),
            "norm": self._norm.state_dict(),
            "count": self._count,
            "in_a_row": self._in_a_row,
            "earlier": list(self._earlier),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        self._early.load_state_dict(state["early"])
        self._norm.load_state_dict(state["norm"])
        self._count, self._in_a_row = state["count"], state["in_a_row"]
        self._earlier = deque(state["earlier"], _ROUTINE_COUNT)


def _spike(signal: str, value: float, bounds: tuple[float, float] | None) -> Spike | None:
    return Spike(signal, value, *bounds) if bounds and value > bounds[1] > bounds[0] else None
