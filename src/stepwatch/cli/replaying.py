"""The text of `stepwatch replay`."""

from collections.abc import Iterator, Sequence

from stepwatch.guards.rules.loss import WARM_UP
from stepwatch.replay.alarms import Alarm
from stepwatch.replay.curves import Curve


def replay_lines(curve: Curve, alarms: Sequence[Alarm]) -> Iterator[str]:
    points, columns = curve
    read = " and ".join(name for name in (columns.loss, columns.grad_norm) if name)
    yield f"Read {read} at {len(points):,} steps, from {points[0].step} to {points[-1].step}."
    for step, kind, finding in alarms:
        yield f"step {step:<8} {kind:<10}  {finding}"
    yield f"{len(alarms) or 'No'} alarm{'s' * (len(alarms) != 1)}."
    if len(points) <= WARM_UP:
        yield f"The rules need more than {WARM_UP} values to detect a spike or a divergence."
