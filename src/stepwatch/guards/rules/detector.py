"""Decides from a step's loss and gradient norm whether it is a spike or a divergence."""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple

from stepwatch.api.health import Outcome
from stepwatch.guards.rules.loss import WARM_UP, Divergence, EarlyRise, LossLevel
from stepwatch.guards.rules.metric import MetricLevel
from stepwatch.guards.rules.window import Window

NORM_RATIO = 2.9
LOSS_RISE = 0.08
MAX_SPIKES_IN_A_ROW = 16
_ROUTINE_COUNT, _ROUTINE_WITHIN = 10, 1000
_MAX_ROUTINE_SIZE = 5
"""About ten times the usual norm. A larger spike is harmful however often it occurs."""

_HARMLESS_NORM, _RECORD_RATIO = 1.0, 10
"""The usual clipping limit, and how far a spike must beat all earlier norms if many are near 0."""
_NORM_WINDOW = 128
_NORM_DEVIATIONS = 5.0
_WIDE_DEVIATION = math.log(2) / 1.28


class Spike(NamedTuple):
    signal: str
    """`grad_norm` or `loss`."""
    value: float
    usual: float
    limit: float

    @property
    def size(self) -> float:
        """The excess over the usual value, as a multiple of the allowed excess."""
        return (self.value - self.usual) / (self.limit - self.usual)

    def __str__(self) -> str:
        name = "gradient norm" if self.signal == "grad_norm" else self.signal
        return f"the {name} was {self.value:.4g}, where {self.usual:.4g} is usual"


class Detection(NamedTuple):
    spike: Spike | None
    divergence: Divergence | None


class Detector:
    """Applies the spike and divergence rules to each step. Ignores missing or non-finite values."""

    def __init__(self, norm_ratio: float = NORM_RATIO, loss_rise: float = LOSS_RISE) -> None:
        self._loss_rise, self._norm_ratio = loss_rise, norm_ratio
        self.loss, self._early = LossLevel(loss_rise), EarlyRise()
        self._norm = NormLevel(norm_ratio)
        self._count = self._in_a_row = 0
        self._largest_norm = _HARMLESS_NORM
        self.recovers_below: float | None = None
        """While a divergence persists, the loss level at which it will have ended."""
        self._earlier: deque[list[float]] = deque(maxlen=_ROUTINE_COUNT)
        """For each recent streak of spikes, the `_count` and the size of its first spike."""

    @property
    def raised_since(self) -> int | None:
        return (
            self.loss.raised_since if self._early.raised_since is None else self._early.raised_since
        )

    @property
    def is_armed(self) -> bool:
        return self._count > WARM_UP

    @property
    def has_diverged(self) -> bool:
        return self._early.raised_since is not None or self.loss.has_diverged

    def rolled_back(self, level_then: float | None = None) -> None:
        """Note a rollback. `level_then` is the loss level at the restored snapshot."""
        limit = self.recovers_below = None
        if self._early.raised_since is not None:
            limit, self._early = self._early.halfway, EarlyRise()
        self.loss.rolled_back(level_then, limit)

    def reset(self) -> None:
        """Relearn what is normal after a model change. Meanwhile `EarlyRise` uses the old level."""
        known = [each for each in (self._early.highest, self.loss.level) if each is not None]
        self._early = EarlyRise(max(known) if known and max(known) > 0 else None)
        self._new_loss_level()
        self._norm = NormLevel(self._norm_ratio)

    def _new_loss_level(self) -> None:
        needless, self.loss = self.loss.needless_rollbacks, LossLevel(self._loss_rise)
        self.loss.needless_rollbacks = needless

    def observe_norm_alone(self, norm: float | None) -> Spike | None:
        """Use this instead of `observe` if the loss is no measure of quality.

        Most steps may then carry no signal, so the median says nothing about those that do.
        """
        if self.raised_since is not None or self.recovers_below is not None:
            self._early, self.recovers_below = EarlyRise(), None
            self._new_loss_level()
        self._count += 1
        if norm is None or not math.isfinite(norm):
            return None
        largest = self._largest_norm
        limit = max(_RECORD_RATIO, self._norm_ratio) * largest if self.is_armed else math.inf
        self._largest_norm = max(largest, min(norm, limit))
        return Spike("grad_norm", norm, largest, limit) if norm > limit else None

    def observe(
        self, step: int, loss: float | None, norm: float | None, rate: float | None = None
    ) -> Detection:
        spike = divergence = None
        if loss is not None and math.isfinite(loss):
            spike = _spike("loss", loss, self.loss.spike_limit())
            if not self.loss.has_diverged and (divergence := self._early.observe(step, loss)):
                self._new_loss_level()  # It has learned from diverged losses.
            if self._early.raised_since is None:
                divergence = self.loss.observe(step, loss, rate)
            if divergence or self.recovers_below is not None:
                self._follow_divergence(divergence)
        if norm is not None and math.isfinite(norm):
            spike = _spike("grad_norm", norm, self._norm.spike_limit()) or spike
            self._norm.observe(norm)
            if not spike:
                self._largest_norm = max(self._largest_norm, norm)
        self._count += 1
        self._in_a_row = self._in_a_row + 1 if spike else 0
        if spike and (self._is_routine(spike) or self._in_a_row > MAX_SPIKES_IN_A_ROW):
            spike = None
        return Detection(spike, divergence)

    def _follow_divergence(self, divergence: Divergence | None) -> None:
        below, level = self.recovers_below, self.loss.level
        if divergence:
            halfway = (
                divergence.baseline + min(divergence.limit, 2 * abs(divergence.baseline))
            ) / 2
            self.recovers_below = halfway if below is None else min(below, halfway)
        elif below is not None and level is not None and level <= below and not self.has_diverged:
            self.recovers_below = None

    def _is_routine(self, spike: Spike) -> bool:
        """Return whether similar spikes recur so often that they are normal, as for a rare task."""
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
            "largest_norm": self._largest_norm,
            "recovers_below": self.recovers_below,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        self._early.load_state_dict(state["early"])
        self._norm.load_state_dict(state["norm"])
        self._count, self._in_a_row = state["count"], state["in_a_row"]
        self._earlier = deque(state["earlier"], _ROUTINE_COUNT)
        self._largest_norm = state.get("largest_norm", _HARMLESS_NORM)
        self.recovers_below = state.get("recovers_below")


def guard_outcomes(
    detector: Detector, metric: MetricLevel | None, why_loss_is_no_measure: str | None
) -> dict[str, Outcome]:
    """Return what the verdict needs to know about spikes and divergences."""
    spike = divergence = Outcome("passed")
    if not detector.is_armed:
        spike = divergence = Outcome("unchecked", f"the rules need more than {WARM_UP} values")
    if why_loss_is_no_measure and not (metric and metric.is_armed):
        advice = "so name a metric such as the reward in SpikeGuard(monitor=)"
        problem = f"and {metric.key} has too few values" if metric else advice
        divergence = Outcome("unchecked", f"{why_loss_is_no_measure}, {problem}")
    if detector.recovers_below is not None or (metric and metric.has_diverged):
        divergence = Outcome("open")
    return {"spike": spike, "divergence": divergence}


def _spike(signal: str, value: float, bounds: tuple[float, float] | None) -> Spike | None:
    return Spike(signal, value, *bounds) if bounds and value > bounds[1] > bounds[0] else None


class NormLevel:
    """Tracks the normal gradient norm, on a logarithmic scale because norms vary by factors.

    Spikes stay in the window. A few of them change neither its median nor its spread. Once they
    fill a tenth of it they do, so a lasting shift becomes the new normal.
    """

    def __init__(self, min_ratio: float) -> None:
        self._min_rise = math.log(min_ratio)
        self._logs = Window(_NORM_WINDOW)
        self._highest: float | None = None

    def spike_limit(self) -> tuple[float, float] | None:
        """Return the usual norm, and the highest norm that is not a spike."""
        if self._highest is None:
            return None
        usual, deviation = self._logs.median, self._logs.deviation
        limit = usual + max(self._min_rise, _NORM_DEVIATIONS * deviation)
        if deviation > _WIDE_DEVIATION:
            # The model fits most batches by now, but a hard one may have a norm as in early steps.
            limit = max(limit, self._highest + self._min_rise)
        return math.exp(usual), math.exp(min(limit, 700))

    def observe(self, norm: float) -> None:
        if norm <= 0:
            return
        self._logs.add(math.log(norm))
        if len(self._logs) >= WARM_UP:
            usual = self._logs.median
            self._highest = usual if self._highest is None else max(self._highest, usual)

    def state_dict(self) -> dict[str, Any]:
        return {"logs": list(self._logs.values), "highest": self._highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logs, self._highest = Window(_NORM_WINDOW, state["logs"]), state["highest"]
