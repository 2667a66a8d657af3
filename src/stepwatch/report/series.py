"""Thins metrics into a fixed number of buckets, keeping the extremes of each."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.verdict.history import Line, number

Floats = NDArray[np.float64]

_CHUNK_VALUES = 100_000


class Series:
    """One metric over a range of steps, in buckets. With one step per bucket, nothing is lost."""

    def __init__(self, first: int, last: int, buckets: int) -> None:
        self.first = first
        self.width = math.ceil((last - first + 1) / buckets)
        size = (last - first) // self.width + 1
        self.low, self.high = np.full(size, np.inf), np.full(size, -np.inf)
        self.broken_at = np.full(size, -1)
        """For each bucket, a step whose value is not finite, or -1."""
        self._low_at, self._high_at = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._sums, self._counts = np.zeros(size), np.zeros(size, np.int64)
        self.latest: tuple[int, float] = (-1, math.nan)

    def add(self, steps: NDArray[np.int64], values: Floats) -> None:
        newest = int(steps.argmax())
        if steps[newest] > self.latest[0]:
            self.latest = int(steps[newest]), float(values[newest])
        buckets = np.clip((steps - self.first) // self.width, 0, len(self.low) - 1)
        finite = np.isfinite(values)
        if not finite.all():
            self.broken_at[buckets[~finite]] = steps[~finite]
            buckets, steps, values = buckets[finite], steps[finite], values[finite]
        for keep, extremes, places in [
            (np.minimum, self.low, self._low_at),
            (np.maximum, self.high, self._high_at),
        ]:
            keep.at(extremes, buckets, values)
            holders = values == extremes[buckets]
            places[buckets[holders]] = steps[holders]
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(self._sums, buckets, values)
        np.add.at(self._counts, buckets, 1)

    def curve(self, exact: dict[int, float] | None = None) -> dict[str, Any]:
        """Return the points for a chart. `exact` adds points where the reader may zoom in."""
        used = self._counts > 0
        points = {step: value for step, value in (exact or {}).items() if math.isfinite(value)}
        for steps, values in [(self._low_at, self.low), (self._high_at, self.high)]:
            points.update(zip(steps[used].tolist(), values[used].tolist(), strict=True))
        order = sorted(points)
        curve: dict[str, Any] = {"x": order, "y": [rounded(points[step]) for step in order]}
        curve["broken"] = self.broken_at[self.broken_at >= 0].tolist()
        if self._counts.max() > 2:
            middles = self.first + np.flatnonzero(used) * self.width + self.width // 2
            means = self._sums[used] / self._counts[used]
            curve["mean"] = {
                "x": np.minimum(middles, self.latest[0]).tolist(),
                "y": [rounded(each) for each in means.tolist()],
            }
        return curve


class Columns:
    """Turns rows into an array for each key, some thousands of rows at a time."""

    def __init__(self) -> None:
        self._alike: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
        self._size = 0

    def add(self, row: Line) -> bool:
        """Add a row, and return whether it is time to call `take`."""
        self._alike[tuple(row)].append(list(row.values()))
        self._size += len(row)
        return self._size >= _CHUNK_VALUES

    def take(self) -> list[tuple[str, NDArray[np.int64], Floats]]:
        alike, self._alike, self._size = self._alike, defaultdict(list), 0
        columns = []
        for keys, rows in alike.items():
            table = _as_table(rows)
            steps = table[:, keys.index("step")].astype(np.int64)
            columns += [
                (key, steps, table[:, index])
                for index, key in enumerate(keys)
                if key not in ("step", "time")
            ]
        return columns


def rounded(value: float) -> float | None:
    """Six digits are more than a chart shows, and keep the file small."""
    if not math.isfinite(value):
        return None
    return value if abs(value) > 1e300 else float(f"{value:.6g}")


def _as_table(rows: list[list[Any]]) -> Floats:
    try:
        table = np.array(rows, dtype=np.float64)  # It reads "NaN" and "Infinity" too.
        if table.ndim == 2:
            return table
    except (ValueError, TypeError):
        pass
    return np.array([[number(each) for each in row] for row in rows], dtype=np.float64)
