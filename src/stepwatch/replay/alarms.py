"""Finds the alarms that the guards would have raised on a recorded curve."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from stepwatch.api.update import is_nonfinite
from stepwatch.guards.rules.detector import Detector

_EPISODE_GAP = 10
"""Bad points with at most this many good ones between them are one episode."""


class Point(NamedTuple):
    step: int
    loss: float | None
    grad_norm: float | None
    rate: float | None = None
    rollbacks: float = 0
    """The number of rollbacks up to the end of this step."""


def point_of(
    step: int, loss: float | None, norm: float | None, other: Callable[[str], float | None]
) -> Point:
    """Build a step's point. `other` looks up the step's value for any other metric key."""
    if other("grad/overflow") and is_nonfinite(norm):
        norm = None  # An ordinary fp16 overflow, which the scaler handles.
    rate = other("lr/group0")
    rate = other("learning_rate") if rate is None else rate
    return Point(step, loss, norm, rate, other("guard/rollbacks") or 0)


class Alarm(NamedTuple):
    step: int
    kind: Literal["spike", "divergence", "nonfinite"]
    finding: str


def find_alarms(points: Iterable[Point]) -> list[Alarm]:
    """Return one alarm for each episode, at the step where the episode was detected."""
    detector, alarms = Detector(), []
    latest: dict[str, int] = {}
    rollbacks = 0.0
    for index, (step, loss, norm, rate, rollbacks_now) in enumerate(points):
        spike, divergence = detector.observe(step, loss, norm, rate)
        if rollbacks_now > rollbacks:
            detector.rolled_back()
        rollbacks = rollbacks_now
        found = []
        if is_nonfinite(loss) or is_nonfinite(norm):
            name, value = ("loss", loss) if is_nonfinite(loss) else ("gradient norm", norm)
            found.append(Alarm(step, "nonfinite", f"the {name} was {value}"))
        elif spike:
            found.append(Alarm(step, "spike", str(spike)))
        if divergence:
            found.append(Alarm(step, "divergence", str(divergence)))
        for alarm in found:
            if alarm.kind not in latest or index - latest[alarm.kind] > _EPISODE_GAP + 1:
                alarms.append(alarm)
            latest[alarm.kind] = index
    return alarms
