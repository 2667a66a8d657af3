"""Where a run's wall time went, over all its launches."""

import bisect
import math
from collections import defaultdict
from typing import NamedTuple

from stepwatch.api.records import ENDED_WELL
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.history import Line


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


class TimeBudget:
    def __init__(self, run: Glance) -> None:
        self._run = run
        self._begun = [start["time"] for start in run.starts]
        self._seen_until = list(self._begun)
        self._pauses: dict[tuple[int, str], float] = defaultdict(float)
        self._kept_s = self._lost_s = self._data_s = self._overhead_s = 0.0

    def add(self, row: Line, is_current: bool) -> None:
        seconds, at = _seconds(row, "speed/step_s"), _seconds(row, "time")
        start = bisect.bisect_right(self._begun, at) - 1
        if start >= 0:
            self._seen_until[start] = max(self._seen_until[start], at)
            for kind in ("evaluation", "saving"):
                if f"time/{kind}_s" in row:
                    self._pauses[start, kind] += _seconds(row, f"time/{kind}_s")
        step = row["step"]
        is_undone = any(a < step <= b and at <= then for a, b, then in self._run.incidents.undone)
        if not is_current or is_undone or row.get("guard/skipped"):
            self._lost_s += seconds
        else:
            self._kept_s += seconds
            self._data_s += _seconds(row, "speed/data_wait_s")
            self._overhead_s += _seconds(row, "stepwatch/overhead_s")

    def spent(self) -> Spent | None:
        """Return the totals, or `None` if the run has no step times from `SpeedMonitor`."""
        starts = self._run.starts
        if not (starts and self._kept_s + self._lost_s):
            return None
        ends = [
            start.get("end_time", seen)
            for start, seen in zip(starts, self._seen_until, strict=True)
        ]
        if self._run.is_live:
            ends[-1] = self._run.now
        paused = {
            kind: sum(
                start.get(f"{kind}_s", self._pauses[index, kind])
                for index, start in enumerate(starts)
            )
            for kind in ("evaluation", "saving")
        }
        data_s = min(self._data_s, self._kept_s)
        overhead_s = min(self._overhead_s, self._kept_s - data_s)
        parts = {
            "compute": self._kept_s - data_s - overhead_s,
            "data": data_s,
            "stepwatch": overhead_s,
            **paused,
            "redone": self._lost_s,
        }
        running_s = sum(end - begun for end, begun in zip(ends, self._begun, strict=True))
        parts["other"] = max(0.0, running_s - sum(parts.values()))
        # The gap after a launch that ended normally is not downtime.
        parts["downtime"] = sum(
            max(0.0, begun - end)
            for start, end, begun in zip(starts, ends, self._begun[1:], strict=False)
            if start.get("status") not in ENDED_WELL
        )
        if (ending := self._run.incidents.ending) and "end_time" not in starts[-1]:
            parts["downtime"] += max(0.0, ending.time - ends[-1])  # Such as the time in a hang.
        total_s = sum(parts.values())
        return Spent(parts, self._kept_s / total_s, overhead_s / (self._kept_s or math.inf))


def _seconds(row: Line, key: str) -> float:
    value = row.get(key)
    return value if isinstance(value, (float, int)) and 0 <= value < math.inf else 0.0
