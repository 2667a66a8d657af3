"""Where a run's wall time went, over all its launches."""

import bisect
import math
from collections import defaultdict
from dataclasses import astuple, dataclass
from operator import itemgetter
from typing import NamedTuple

from stepwatch.api.records import ENDED_WELL
from stepwatch.report.buckets import Span
from stepwatch.report.rows import Rows, is_same_row
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.history import Line

_PAUSES = {"evaluation": "time/evaluation_s", "saving": "time/saving_s"}


class Spent(NamedTuple):
    parts: dict[str, float]
    """Seconds, which add up to the wall time."""
    goodput: float
    """The fraction of the wall time spent on steps that were not redone, undone or skipped."""
    overhead: float
    """The fraction of those steps' time that stepwatch took."""

    @property
    def total_s(self) -> float:
        return sum(self.parts.values())


@dataclass
class _Useful:
    """The seconds of steps that were not skipped."""

    step_s: float = 0.0
    data_s: float = 0.0
    overhead_s: float = 0.0

    def add(self, row: Line, times: int) -> None:
        if not row.get("guard/skipped"):
            self.step_s += times * _seconds(row, "speed/step_s")
            self.data_s += times * _seconds(row, "speed/data_wait_s")
            self.overhead_s += times * _seconds(row, "stepwatch/overhead_s")


class TimeBudget:
    """Adds up the rows as they come, and takes those out again that a resume replaces."""

    def __init__(self, run: Glance, rows: Rows) -> None:
        self._run, self._rows = run, rows
        self._seen_until: dict[int, float] = {}
        self._pauses: dict[tuple[int, str], float] = defaultdict(float)
        self._all_steps_s = 0.0
        self._current = _Useful()
        self._undone: tuple[object, _Useful] = None, _Useful()

    def add(self, row: Line) -> None:
        self._count(row, 1)
        self._current.add(row, 1)

    def go_back(self, row: Line) -> None:
        for replaced in self._rows.within(Span(row["step"])):
            self._current.add(replaced, -1)
            if is_same_row(row, replaced):
                self._count(replaced, -1)

    def _count(self, row: Line, sign: int) -> None:
        self._all_steps_s += sign * _seconds(row, "speed/step_s")
        at = _seconds(row, "time")
        start = bisect.bisect_right(self._run.starts, at, key=itemgetter("time")) - 1
        self._seen_until[start] = max(self._seen_until.get(start, 0.0), at)
        for kind, key in _PAUSES.items():
            if key in row:
                self._pauses[start, kind] += sign * _seconds(row, key)

    def _undone_steps(self) -> _Useful:
        """A rollback is known only after its steps, so their rows are read again."""
        rollbacks = list(self._run.incidents.undone)
        read_until = min(self._rows.last_step, max((last for _, last, _ in rollbacks), default=0))
        if self._undone[0] != (state := (rollbacks, self._rows.version, read_until)):
            self._undone = state, _Useful()
            for index, (restored, last, then) in enumerate(rollbacks):
                for row in self._rows.within(Span(restored + 1, last)):
                    step, at = row["step"], _seconds(row, "time")
                    is_counted = any(a < step <= b and at <= t for a, b, t in rollbacks[:index])
                    self._undone[1].add(row, at <= then and not is_counted)
        return self._undone[1]

    def spent(self) -> Spent | None:
        """Return the totals, or `None` if the run has no step times from `SpeedMonitor`."""
        starts = self._run.starts
        if not (starts and self._all_steps_s > 0):
            return None
        begins = [start["time"] for start in starts]
        ends = [
            start.get("end_time", self._seen_until.get(index, start["time"]))
            for index, start in enumerate(starts)
        ]
        pairs = zip(astuple(self._current), astuple(self._undone_steps()), strict=True)
        kept_s, data_s, overhead_s = (_rest(current, undone) for current, undone in pairs)
        if self._run.is_live:
            ends[-1] = self._run.now
        paused = {
            kind: sum(
                start.get(f"{kind}_s", self._pauses[index, kind])
                for index, start in enumerate(starts)
            )
            for kind in _PAUSES
        }
        data_s = min(data_s, kept_s)
        overhead_s = min(overhead_s, kept_s - data_s)
        parts = {
            "compute": kept_s - data_s - overhead_s,
            "data": data_s,
            "stepwatch": overhead_s,
            **paused,
            "redone": _rest(self._all_steps_s, kept_s),
        }
        running_s = sum(end - begun for end, begun in zip(ends, begins, strict=True))
        parts["other"] = max(0.0, running_s - sum(parts.values()))
        # The gap after a launch that ended normally is not downtime.
        parts["downtime"] = sum(
            max(0.0, begun - end)
            for start, end, begun in zip(starts, ends, begins[1:], strict=False)
            if start.get("status") not in ENDED_WELL
        )
        if (ending := self._run.incidents.ending) and "end_time" not in starts[-1]:
            parts["downtime"] += max(0.0, ending.time - ends[-1])  # Such as the time in a hang.
        total_s = sum(parts.values())
        return Spent(parts, kept_s / total_s, overhead_s / (kept_s or math.inf))


def _rest(whole_s: float, part_s: float) -> float:
    """Sums that were taken in another order leave a rounding error, which is no time."""
    return 0.0 if math.isclose(whole_s, part_s) else max(0.0, whole_s - part_s)


def _seconds(row: Line, key: str) -> float:
    value = row.get(key)
    return value if isinstance(value, (float, int)) and 0 <= value < math.inf else 0.0
