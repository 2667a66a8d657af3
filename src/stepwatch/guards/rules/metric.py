"""The rule for a guarded metric, such as the reward: whether it has collapsed."""

import math
import statistics
from typing import Any, NamedTuple

_MIN_VALUES, _MIN_STEPS, _MAX_VALUES = 3, 16, 64
_STANDARD_ERRORS, _LUCK = 5, 3
"""The best of many levels is a lucky one, so `_LUCK` standard errors are taken off it."""
_LASTING_VALUES, _LASTING_STEPS = 8, 250
"""Agents have bursts and dips, so a level counts only if it lasts for one of these."""
_FORGET_AFTER_STEPS = 1000
# An episode's return is known only when it ends, so the restored weights get time to show.
_TRIAL_VALUES, _TRIAL_STEPS = 10, 48


class Collapse(NamedTuple):
    metric: str
    value: float
    """The mean of the latest values."""
    baseline: float
    since: int

    def __str__(self) -> str:
        return (
            f"{self.metric} has collapsed since step {self.since}: it is now {self.value:.4g}, "
            f"and was {self.baseline:.4g}"
        )


class MetricLevel:
    """Finds a metric that has lost most of what it had gained, and far more than its noise.

    It uses means, because the median of a reward of 0 or 1 says little.
    """

    def __init__(self, key: str, *, is_higher_better: bool) -> None:
        self.key = key
        self.has_diverged = False
        self.needless_rollbacks = 0
        self.raised_since: int | None = None
        self._sign = 1 if is_higher_better else -1
        self._recent: list[list[Any]] = []
        self._levels: list[float] = []
        self._low_steps: list[int] = []
        self._start: float | None = None
        self._best = self._best_error = self._variance = self._level = 0.0
        self._best_step = self._ignored_until = self._count = 0
        self._rollbacks = self._trial_values = self._trial_end = 0
        self._replaced_level: float | None = None
        """While a rollback is on trial, the level of the weights that it replaced."""

    @property
    def is_armed(self) -> bool:
        return self._start is not None

    @property
    def is_judging_rollback(self) -> bool:
        return self._replaced_level is not None

    @property
    def _lasting_level(self) -> float:
        return min(self._level, statistics.median_low(self._levels))

    def observe(self, step: int, value: float) -> Collapse | None:
        if step <= self._ignored_until or not math.isfinite(value):
            return None
        self._ignored_until = step
        if not self._add(step, self._sign * value):
            return None
        error = math.sqrt(self._variance / len(self._recent))
        level = self._level
        self._levels = [*self._levels[1 - _LASTING_VALUES :], level]
        is_old = step - self._best_step > _FORGET_AFTER_STEPS
        if self._start is None:
            self._start = level
            self._rebase(step, error)
        elif self._replaced_level is not None:
            self._trial_values += 1
            least_gain = max(3 * error, (self._best - self._replaced_level) / 10)
            is_better = level > self._replaced_level + least_gain
            if not is_better and (self._trial_values < _TRIAL_VALUES or step < self._trial_end):
                return None
            self.needless_rollbacks += not is_better
            self._replaced_level = None
            self._rebase(step, error)
        elif self._lasting_level - _LUCK * error > self._best or (is_old and not self.has_diverged):
            self._rebase(step, error)
        # A reward that swings by itself must not use the rollbacks up.
        patience = 2**self.needless_rollbacks * 1.25**self._rollbacks
        allowed = patience * max(
            2 / 3 * (self._best - self._start),
            abs(self._best) / 2,
            _STANDARD_ERRORS * max(error, self._best_error),
        )
        self._low_steps = (
            [*self._low_steps[:_LASTING_VALUES], step] if level < self._best - allowed else []
        )
        if level >= self._best - allowed / 2:
            self.raised_since, self.has_diverged = None, False
            return None
        self.raised_since = self.raised_since or self._recent[0][0]
        low = self._low_steps
        if self.has_diverged or not low:
            return None
        if len(low) < _LASTING_VALUES and step - low[0] < _LASTING_STEPS:
            return None
        self.has_diverged = True
        return Collapse(self.key, self._sign * level, self._sign * self._best, self.raised_since)

    def rolled_back(self, step: int) -> None:
        self._replaced_level = self._level if self.has_diverged else None
        self._rollbacks += self.has_diverged
        self._levels = []
        self._recent, self._low_steps, self._ignored_until = [], [], step
        self._trial_values, self._trial_end = 0, step + _TRIAL_STEPS
        self.raised_since, self.has_diverged = None, False
        if self._replaced_level is None:  # The restored weights have a level of their own.
            self._best_step = -2 * _FORGET_AFTER_STEPS

    def _add(self, step: int, value: float) -> bool:
        """Return whether there are enough values for a level."""
        recent = self._recent
        if recent:
            self._count += 1
            weight = max(1 / self._count, 1 / 128)
            change = value - recent[-1][1]
            if self._count > _MAX_VALUES // 4 and self._variance:  # A collapse is no noise.
                change = min(abs(change), 6 * math.sqrt(self._variance))
            self._variance += weight * (change * change / 2 - self._variance)
        recent.append([step, value])
        while len(recent) > _MAX_VALUES or _is_enough(recent[1:]):
            del recent[0]
        self._level = statistics.fmean(value for _, value in recent)
        return _is_enough(recent)

    def _rebase(self, step: int, error: float) -> None:
        self._best = self._lasting_level - _LUCK * error
        self._best_error, self._best_step = error, step

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["key"], state["_sign"]) == (self.key, self._sign):
            vars(self).update(state)


def _is_enough(recent: list[list[Any]]) -> bool:
    return len(recent) >= _MIN_VALUES and recent[-1][0] - recent[0][0] + 1 >= _MIN_STEPS
