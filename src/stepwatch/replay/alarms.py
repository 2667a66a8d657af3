"""Finds the alarms that the guards would have raised on a recorded curve."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from stepwatch.api.update import is_nonfinite
from stepwatch.guards.rules.detector import Detector
from stepwatch.guards.rules.metric import MetricLevel

_EPISODE_GAP = 10
"""Bad points with at most this many good ones between them are one episode."""


class Point(NamedTuple):
    step: int
    loss: float | None
    grad_norm: float | None
    rate: float | None = None
    rollbacks: float | None = None
    """The number of rollbacks up to the end of this step."""
    eval_loss: float | None = None
    reward: float | None = None


class Alarm(NamedTuple):
    step: int
    kind: Literal["spike", "divergence", "nonfinite"]
    finding: str


class Guards:
    """The guards' rules, with one alarm for each episode, at the step where it was detected."""

    def __init__(self) -> None:
        self.detector = Detector()
        self.reward: MetricLevel | None = None
        self.alarms: list[Alarm] = []
        self._latest: dict[str, int] = {}
        self._count = 0

    def observe(self, point: Point, *, is_supervised: bool = True) -> None:
        step, loss, norm = point[:3]
        spike, divergence = None, None
        if loss is not None or norm is not None:
            self._count += 1
            if is_supervised:
                spike, divergence = self.detector.observe(step, loss, norm, point.rate)
            else:
                spike = self.detector.observe_norm_alone(norm)
        if is_nonfinite(loss) or is_nonfinite(norm):
            name, value = ("loss", loss) if is_nonfinite(loss) else ("gradient norm", norm)
            self._raise(Alarm(step, "nonfinite", f"the {name} was {value}"))
        elif spike:
            self._raise(Alarm(step, "spike", str(spike)))
        if divergence:
            self._raise(Alarm(step, "divergence", str(divergence)))
        if point.reward is not None and not is_supervised:
            self.reward = self.reward or MetricLevel("the reward", is_higher_better=True)
            if collapse := self.reward.observe(step, point.reward):
                self._raise(Alarm(step, "divergence", str(collapse)))

    def rolled_back(self, step: int) -> None:
        self.detector.rolled_back()
        if self.reward:
            self.reward.rolled_back(step)

    def _raise(self, alarm: Alarm) -> None:
        latest = self._latest.get(alarm.kind)
        if latest is None or self._count - latest > _EPISODE_GAP + 1:
            self.alarms.append(alarm)
        self._latest[alarm.kind] = self._count


def find_alarms(points: Iterable[Point]) -> list[Alarm]:
    guards = Guards()
    for point in points:
        guards.observe(point)
    return guards.alarms
