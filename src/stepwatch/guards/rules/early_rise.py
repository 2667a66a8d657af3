"""A coarse rule for a run's first steps, while the fine ones are still learning."""

import statistics
from typing import Any

from stepwatch.guards.rules.loss_level import Divergence

_FIRST, _LATEST = 8, 5
_WATCH_STEPS, _EPISODE_STEPS = 48, 128
_FACTOR = 5
_SHOW_THE_CHANGE = 2
# Some losses start at zero and grow by orders of magnitude, such as a KL penalty.
_LEAST_LOSS = 0.01


class EarlyRise:
    """Finds a loss that stands at several times the highest of its first values."""

    def __init__(self, level: float | None = None) -> None:
        """After a change made on purpose, `level` is the highest that was usual before it."""
        self.raised_since: int | None = None
        self._first = [] if level is None else [max(level, _LEAST_LOSS)] * _FIRST
        self._trusted = 0 if level is None else _SHOW_THE_CHANGE
        self._latest: list[list[Any]] = []
        self._steps_left = _WATCH_STEPS

    @property
    def highest(self) -> float | None:
        return max(self._first, default=None)

    def observe(self, step: int, loss: float) -> Divergence | None:
        if not self._steps_left:
            self.raised_since = None
            return None
        self._steps_left -= 1
        if self._trusted:
            self._trusted -= 1
            self._first = [max(self._first[0], loss)] * _FIRST
        first = self._first
        if len(first) < _FIRST and (len(first) < _LATEST or loss <= _FACTOR * max(first)):
            first.append(loss)
        self._latest = [*self._latest[1 - _LATEST :], [step, loss]]
        if min(first) < max(_LEAST_LOSS, max(first) / 10):
            return None
        level, limit = statistics.median(each for _, each in self._latest), _FACTOR * max(first)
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
