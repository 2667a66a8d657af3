"""The rules for the loss: its normal level, its noise, and whether it has diverged."""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple

from stepwatch.guards.rules.window import Window

WARM_UP = 32
_SHORT, _LONG = 21, 64
_MARK_EVERY = 8
"""Every this many steps, the long median and the noise are recorded. That record is a mark."""
_MARKS = 128
_SIGNED_MARKS = 24
_SEEDED_MARKS = 8
"""The weight of a trial's noise. With less, a divergence soon after it would pass for noise."""
_REBASE_AFTER = 128

_FIRST_LOSSES, _LATEST_LOSSES = 8, 5
_EARLY_STEPS, _EPISODE_STEPS = 48, 128
_EARLY_FACTOR = 5
_TRUSTED_AFTER_CHANGE = 2
# Some losses, such as a KL penalty, start at zero and grow by orders of magnitude.
_MIN_LOSS = 0.01

_SAME_LR = 1.1
_UNPROVEN_LR = 3
"""A trial at this many times the highest healthy learning rate says nothing about the data."""


class Divergence(NamedTuple):
    loss: float
    """The latest loss."""
    baseline: float
    limit: float
    since: int
    """The first step of the rise."""

    def __str__(self) -> str:
        return (
            f"the loss has been too high since step {self.since}: it is now {self.loss:.4g}, "
            f"and was {self.baseline:.4g}"
        )


class LossLevel:
    """Tracks the level and the noise of the loss, and detects a lasting rise.

    The baseline is the lowest median of the last thousand steps, so it does not follow a rise.
    """

    def __init__(self, min_rise: float) -> None:
        self._min_rise = min_rise
        self._short, self._long, self._residuals = Window(_SHORT), Window(_LONG), Window(_LONG)
        self._levels: deque[float] = deque(maxlen=_MARKS)
        self._noises: deque[float] = deque(maxlen=_MARKS)
        self._swings: deque[float] = deque(maxlen=_MARKS)
        """How far the loss was above the baseline in earlier rises that proved harmless."""
        self._open_swings: deque[float] = deque(maxlen=_MARKS)
        self._count = 0
        self._first = 0.0
        self._highest: float | None = None
        self._diverged_for: int | None = None
        self._after_rollback: list[float] | None = None
        self._blames_data_above: float | None = None
        self._expected = 0.0
        """The loss that the restored weights had on the old data, or 0 if it is unknown."""
        self._trial_rates: list[float] = []
        self.needless_rollbacks = 0
        """Each needless rollback doubles the rise that counts as a divergence."""
        self._rates = _LossByLearningRate()
        self._floor: list[float] | None = None
        """After a warm restart: the loss level that is allowed, and the `_count` when that ends."""
        self.raised_since: int | None = None
        """The step since which the loss has been suspiciously high."""
        self._refresh()

    @property
    def has_diverged(self) -> bool:
        return self._diverged_for is not None

    @property
    def is_judging_rollback(self) -> bool:
        return self._blames_data_above is not None

    @property
    def level(self) -> float | None:
        return self._short.median if self._short.is_full else None

    @property
    def _latest_noise(self) -> float:
        return self._residuals.quantile(0.84) - self._residuals.median

    def spike_limit(self) -> tuple[float, float] | None:
        """Return the usual loss, and the highest loss that a merely hard batch may have."""
        if not self._levels or self._highest is None or self._after_rollback is not None:
            return None
        usual, high = self._long.median, self._long.quantile(0.9)
        # Near zero, a multiple of the loss means little, so also use how far the loss has fallen.
        rise = max(
            1.5 * abs(usual),
            0.5 * (self._highest - usual),
            10 * max(self._high_noise, self._residuals.deviation),
            usual * min(high / usual, 1e3) ** 5 - usual if usual > 0 else 0.0,
        )
        return (
            (usual, max(usual, self._floor[0] if self._floor else usual) + rise) if rise else None
        )

    def observe(self, step: int, loss: float, rate: float | None) -> Divergence | None:
        """Add a loss. Return a divergence only at the step where it is first detected."""
        self._add(loss, rate)
        if not self._levels or self._after_rollback is not None:
            return None
        baseline, rise = self._baseline, self._rise
        level = self._short.median if self._short.is_full else baseline
        if level <= baseline + rise / 3 and loss <= baseline + max(rise, 4 * self._noise):
            self.raised_since = self._diverged_for = None
            return None
        if self.raised_since is None:
            self.raised_since = step
        if self._diverged_for is not None:
            self._diverged_for += 1
            if self._diverged_for >= _REBASE_AFTER:
                earlier = self._levels[-min(len(self._levels), _REBASE_AFTER // _MARK_EVERY)]
                if max(level, self._long.median) <= earlier + rise / 4:  # It has stopped rising.
                    self._reset_baseline(self._long.median)
            return None
        if self.is_judging_rollback:
            return None
        # The long median detects a rise that noise hides from the short one. After a rollback it
        # has few values, and so more noise.
        slow_rise = self._slow_rise * math.sqrt(max(1.0, WARM_UP / len(self._long)))
        for median, allowed in [(level, rise), (self._long.median, slow_rise)]:
            if allowed and median > baseline + allowed:
                self._diverged_for = 0
                return Divergence(loss, baseline, baseline + allowed, self.raised_since)
        return None

    def rolled_back(self, level_then: float | None, limit: float | None = None) -> None:
        """Note a rollback. If the restored weights have a high loss too, the data has changed.

        `limit` says what is high, if another rule has found the divergence.
        """
        self._blames_data_above, self._expected, self._trial_rates = limit, 0.0, []
        if self.has_diverged and level_then is not None:
            expected = self._expected = max(level_then, self._baseline)
            rise = max(self._rise, self._short.quantile(0.75) - expected)
            self._blames_data_above = expected + rise / 2
        self._short, self._long = Window(_SHORT), Window(_LONG)
        self._after_rollback = []
        self.raised_since = self._diverged_for = None

    def judge_rollback(self) -> None:
        """Decide whether the restored weights have a high loss too."""
        limit, self._blames_data_above = self._blames_data_above, None
        if limit is None or not self._long:
            return
        losses, level = list(self._long.values), self._long.median
        if level > limit and self._was_high_when_restored(losses, limit):
            self.needless_rollbacks += 1
            if self._levels:
                # Other data has another noise, which would pass for the next divergence.
                self._residuals = Window(_LONG, (each - level for each in losses))
                noise = max(self._noise, self._latest_noise)
                self._noises = deque([noise] * _SEEDED_MARKS, _MARKS)
                self._reset_baseline(max(level, self._baseline))

    def _was_high_when_restored(self, losses: list[float], limit: float) -> bool:
        """Rule out that the trial's own updates have raised the loss, by diverging again."""
        if self._trial_rates and (marks := self._rates.marks):
            moved, highest, latest = sum(self._trial_rates), marks[0][0], marks[-1][0]
            if moved <= latest:  # Less than one usual update, as in a warm-up.
                return True
            if moved > _UNPROVEN_LR * highest * len(self._trial_rates):
                return False
        first_limit = limit - 1.5 * self._noise
        if 0 < self._expected < limit:  # The noise may have grown with the loss.
            first_limit = min(first_limit, math.sqrt(self._expected * limit))
        return min(losses[:2]) > first_limit  # The first may be a hard batch.

    def _add(self, loss: float, rate: float | None) -> None:
        if self._long:
            self._residuals.add(loss - self._long.median)
        self._short.add(loss)
        self._long.add(loss)
        self._count += 1
        if self._count == 1:
            self._first = loss
        if rate is not None and self.is_judging_rollback:
            self._trial_rates.append(rate)
        self._follow_learning_rate(rate)
        if self._after_rollback is not None:
            self._after_rollback.append(loss)
            if len(self._after_rollback) == 2:  # The first may be a hard batch.
                lowest, self._after_rollback = min(self._after_rollback), None
                if self._levels:
                    self._reset_baseline(max(lowest, self._baseline))
        elif len(self._long) == _MARK_EVERY and self.is_judging_rollback:
            self.judge_rollback()
        elif len(self._long) >= WARM_UP and self._count % _MARK_EVERY == 0:
            level = self._long.median
            self._highest = level if self._highest is None else max(self._highest, level)
            self._levels.append(level)
            self._noises.append(self._latest_noise)
            self._open_swings.append(max(0.0, level - self._baseline))
            if self.raised_since is None:
                self._swings += self._open_swings
                self._open_swings.clear()
                if rate is not None:
                    self._rates.note(rate, level)
            self._refresh()

    def _follow_learning_rate(self, rate: float | None) -> None:
        """After a warm restart, allow the loss to return to its level at that learning rate."""
        level = None if rate is None else self._rates.level_on_return(rate)
        if level is not None:
            self._floor = [max(level, (self._floor or [level])[0]), self._count + _REBASE_AFTER]
            self._refresh()
        elif self._floor and self._count > self._floor[1]:
            floor, self._floor = self._floor[0], None
            if not self.has_diverged:
                self._reset_baseline(min(floor, self._long.median))

    def _reset_baseline(self, level: float) -> None:
        self._levels.clear()
        self._levels.append(level)
        if self.has_diverged:
            self._swings += self._open_swings
        self._open_swings.clear()
        self.raised_since = self._diverged_for = None
        self._refresh()

    def _refresh(self) -> None:
        levels = list(self._levels)
        is_signed = bool(levels and self._long) and min(*levels, self._long.quantile(0.1)) < 0
        if is_signed:  # A loss that can be negative may drift upwards, as a policy loss does.
            levels = levels[-_SIGNED_MARKS - (self._diverged_for or 0) // _MARK_EVERY :]
        self._baseline = min(levels, default=math.inf)
        if self._floor:
            self._baseline = max(self._baseline, self._floor[0])
        noises = Window(_MARKS, self._noises or [0.0])
        self._noise, self._high_noise = noises.median, noises.quantile(0.9)
        descent = 0.0 if self._highest is None else self._highest - self._baseline
        scale, noise = max(abs(self._baseline), 0.05 * descent), self._noise
        least = max(self._min_rise * scale, 4 * statistics.median(self._swings or [0.0]))
        if self._baseline == 0:  # A hinge loss leaves 0 whenever one sample crosses the margin.
            least = max(least, self._min_rise * self._first)
        if is_signed:  # Its zero is arbitrary, so measure the rise against the noise.
            least = max(least, 6 * noise)
        patience = 2**self.needless_rollbacks
        # A small rise must be far above the noise. A large rise only has to clear the noise.
        self._rise = patience * max(least, min(4 * noise, 0.25 * scale), 1.8 * noise)
        self._slow_rise = patience * max(least, 0.25 * scale, 1.1 * noise)

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self._long.values),
            "residuals": list(self._residuals.values),
            "levels": list(self._levels),
            "noises": list(self._noises),
            "swings": list(self._swings),
            "open_swings": list(self._open_swings),
            "count": self._count,
            "first": self._first,
            "highest": self._highest,
            "diverged_for": self._diverged_for,
            "after_rollback": self._after_rollback,
            "blames_data_above": self._blames_data_above,
            "expected": self._expected,
            "trial_rates": list(self._trial_rates),
            "needless_rollbacks": self.needless_rollbacks,
            "rates": self._rates.marks,
            "floor": self._floor,
            "limits": [self._baseline, self._rise, self._slow_rise] if self._levels else None,
            "raised_since": self.raised_since,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._short, self._long = Window(_SHORT, state["losses"]), Window(_LONG, state["losses"])
        self._residuals = Window(_LONG, state["residuals"])
        self._levels = deque(state["levels"], _MARKS)
        self._noises = deque(state["noises"], _MARKS)
        self._swings = deque(state["swings"], _MARKS)
        self._open_swings = deque(state["open_swings"], _MARKS)
        self._count, self._highest = state["count"], state["highest"]
        self._first = state.get("first", 0.0)
        self._diverged_for, self.raised_since = state["diverged_for"], state["raised_since"]
        self._after_rollback = state["after_rollback"]
        self._blames_data_above = state["blames_data_above"]
        self._expected = state.get("expected", 0.0)
        self._trial_rates = list(state.get("trial_rates", ()))
        self.needless_rollbacks = state["needless_rollbacks"]
        self._rates, self._floor = _LossByLearningRate(state["rates"]), state["floor"]
        self._refresh()
        if state["limits"]:  # These date from the latest mark, so `_refresh` cannot recompute them.
            self._baseline, self._rise, self._slow_rise = state["limits"]


class EarlyRise:
    """A coarse divergence rule for the first steps, while `LossLevel` is still warming up.

    It fires when the loss stays at several times the highest of its first values.

    Args:
        level: After a deliberate change to the model, the highest normal loss before the change.
    """

    def __init__(self, level: float | None = None) -> None:
        self.raised_since: int | None = None
        self._first = [] if level is None else [max(level, _MIN_LOSS)] * _FIRST_LOSSES
        self._trusted = 0 if level is None else _TRUSTED_AFTER_CHANGE
        self._latest: list[list[Any]] = []
        self._steps_left = _EARLY_STEPS

    @property
    def highest(self) -> float | None:
        return max(self._first, default=None)

    @property
    def halfway(self) -> float:
        """Halfway between the first losses and the latest."""
        return float(max(self._first) + statistics.median(each for _, each in self._latest)) / 2

    def observe(self, step: int, loss: float) -> Divergence | None:
        if not self._steps_left:
            self.raised_since = None
            return None
        self._steps_left -= 1
        if self._trusted:
            self._trusted -= 1
            self._first = [max(self._first[0], loss)] * _FIRST_LOSSES
        first = self._first
        if len(first) < _FIRST_LOSSES and (
            len(first) < _LATEST_LOSSES or loss <= _EARLY_FACTOR * max(first)
        ):
            first.append(loss)
        self._latest = [*self._latest[1 - _LATEST_LOSSES :], [step, loss]]
        if min(first) < max(_MIN_LOSS, max(first) / 10):
            return None
        level, limit = (
            statistics.median(each for _, each in self._latest),
            _EARLY_FACTOR * max(first),
        )
        if self.raised_since is not None:
            if level <= max(first):
                self._steps_left = 0
            return None
        if level <= limit:
            return None
        self.raised_since = since = next(at for at, each in self._latest if each > limit)
        self._steps_left = _EPISODE_STEPS
        return Divergence(loss, statistics.median(first), limit, since)

    def state_dict(self) -> dict[str, Any]:
        return {
            "raised_since": self.raised_since,
            "first": self._first,
            "trusted": self._trusted,
            "latest": self._latest,
            "steps_left": self._steps_left,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.raised_since, self._steps_left = state["raised_since"], state["steps_left"]
        self._first, self._latest = state["first"], state["latest"]
        self._trusted = state["trusted"]


class _LossByLearningRate:
    """The loss that the run had at each learning rate, for schedules with warm restarts."""

    def __init__(self, marks: Any = ()) -> None:
        self.marks: list[list[float]] = [list(mark) for mark in marks]
        """Pairs of a learning rate and the latest healthy loss near it, highest rate first."""

    def note(self, rate: float, level: float) -> None:
        while self.marks and self.marks[-1][0] * _SAME_LR < rate:
            self.marks.pop()
        if self.marks and self.marks[-1][0] < rate * _SAME_LR:
            self.marks[-1] = [max(rate, self.marks[-1][0]), level]
        elif rate > 0:
            self.marks.append([rate, level])

    def level_on_return(self, rate: float) -> float | None:
        """If the learning rate has risen back to an earlier value, return the loss it had then."""
        if not self.marks or rate <= self.marks[-1][0] * _SAME_LR:
            return None
        return next(
            (level for high, level in reversed(self.marks) if rate <= high * _SAME_LR), None
        )
