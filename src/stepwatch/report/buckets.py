"""Thins metrics into a bounded number of buckets of steps, keeping the extremes of each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwatch.verdict.history import Line, number

Floats = NDArray[np.float64]
Curve = dict[str, list[Any]]
"""Points as `x` and `y`, or buckets as `from`, `to`, `low`, `high` and `mean`. Either way, `broken`
has steps whose value is not finite."""

MOST_KEYS = 10_000
_FEWEST_BUCKETS = 16
_CHUNK_VALUES = 100_000

FROM, TO, LOW, HIGH, SUM, COUNT, BROKEN = range(7)
_MERGES = (np.minimum, np.maximum, np.minimum, np.maximum, np.add, np.add, np.maximum)
_EMPTY = np.array([np.inf, -np.inf, np.inf, -np.inf, 0, 0, -1]).reshape(-1, 1, 1)


class Span(NamedTuple):
    """A range of steps, with both its ends."""

    first: float = 0
    last: float = math.inf


class Block(NamedTuple):
    """Rows that have the same keys, in step order."""

    keys: tuple[str, ...]
    steps: Floats
    values: Floats
    """By key and row."""


class Buckets:
    """The metrics that `takes` accepts. Buckets double in width as the steps or the keys grow.

    With one value in a bucket, nothing is lost.
    """

    def __init__(
        self, takes: Callable[[str], bool], size: int, most_cells: int, span: Span
    ) -> None:
        self._takes, self._most_cells, self._span = takes, most_cells, span
        self._places: dict[str, int] = {}
        self._cells: Floats = np.tile(_EMPTY, (1, 0, size))
        """By field, key and bucket."""
        self._first: int | None = None
        self.width = 1
        self.is_full = False
        """Whether keys were left out, beyond `MOST_KEYS`."""

    def names(self) -> list[str]:
        is_used = np.any(_is_used(self._cells), axis=1).tolist()
        return [key for key, place in self._places.items() if is_used[place]]

    def add(self, block: Block) -> None:
        is_within = (block.steps >= self._span.first) & (block.steps <= self._span.last)
        columns, places = self._place(block.keys)
        steps, values = block.steps[is_within], block.values[columns][:, is_within]
        if self._first is None and len(steps):
            self._first = int(steps[0])
        if self._first is None or not values.size:
            return
        while (steps[-1] - self._first) // self.width >= self._cells.shape[2]:
            self._double_width(self._cells.shape[2])
        buckets = np.maximum(steps - self._first, 0).astype(np.int64) // self.width
        used, starts = np.unique(buckets, return_index=True)
        is_finite, where = np.isfinite(values), np.ix_(np.array(places), used)
        fields = steps, steps, values, values, values, np.ones(1)
        with np.errstate(over="ignore", invalid="ignore"):
            for cells, merge, field, empty in zip(
                self._cells, _MERGES, fields, _EMPTY, strict=False
            ):
                new = merge.reduceat(np.where(is_finite, field, empty), starts, axis=1)
                cells[where] = merge(cells[where], new)
        if not is_finite.all():
            new = np.maximum.reduceat(np.where(is_finite, -1, steps), starts, axis=1)
            self._cells[BROKEN][where] = np.maximum(self._cells[BROKEN][where], new)

    def forget_from(self, step: int) -> int:
        """Empty the step's bucket and all later ones. Return the first step that is forgotten."""
        if self._first is None or step <= self._first:
            self._cells[:], self._first, self.width = _EMPTY, None, 1
            return step
        bucket = (step - self._first) // self.width
        self._cells[:, :, bucket:] = _EMPTY
        return self._first + bucket * self.width

    def cells(self, keys: Sequence[str], span: Span, most: int) -> Floats:
        """Return by field, key and bucket at most `most` buckets that have values.

        They cover the span, and one bucket more on each side, so that lines reach the edges.
        """
        cells = np.tile(_EMPTY, (1, len(keys), self._cells.shape[2]))
        for index, key in enumerate(keys):
            if key in self._places:
                cells[:, index] = self._cells[:, self._places[key]]
        used = np.flatnonzero(_is_used(cells).any(0))
        begins = (self._first or 0) + used * self.width
        start = np.searchsorted(begins + self.width - 1, span.first)
        used = used[max(start - 1, 0) : np.searchsorted(begins, span.last, "right") + 1]
        if len(used) <= most:
            return cells[:, :, used]
        groups = (used - used[0]) // math.ceil((used[-1] - used[0] + 1) / most)
        return _merged(cells[:, :, used], np.unique(groups, return_index=True)[1])

    def curve(self, key: str, span: Span, most: int) -> Curve:
        cells = self.cells([key], span, most)[:, 0]
        broken = {"broken": _whole(cells[BROKEN][cells[BROKEN] >= 0])}
        cells = cells[:, cells[COUNT] > 0]
        shown = _rounding(cells[LOW], cells[HIGH])
        if (cells[COUNT] == 1).all():
            return {"x": _whole(cells[FROM]), "y": shown(cells[LOW]), **broken}
        means = np.clip(np.nan_to_num(cells[SUM] / cells[COUNT]), cells[LOW], cells[HIGH])
        steps = {"from": _whole(cells[FROM]), "to": _whole(cells[TO]), **broken}
        return {"low": shown(cells[LOW]), "high": shown(cells[HIGH]), "mean": shown(means), **steps}

    def _place(self, keys: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return which of the keys are taken, and their places. New keys get one."""
        places = self._places
        for key in keys:
            if key not in places and key not in ("step", "time") and self._takes(key):
                self.is_full |= len(places) == MOST_KEYS
                if not self.is_full:
                    places[key] = len(places)
        if len(places) > self._cells.shape[1]:
            room = min(max(len(places), self._cells.shape[1] * 5 // 4), MOST_KEYS)
            while (size := self._cells.shape[2]) > max(self._most_cells / room, _FEWEST_BUCKETS):
                self._double_width(size // 2)
            more = np.tile(_EMPTY, (1, room - self._cells.shape[1], size))
            self._cells = np.concatenate([self._cells, more], axis=1)
        columns = [column for column, key in enumerate(keys) if key in places]
        return columns, [places[keys[column]] for column in columns]

    def _double_width(self, size: int) -> None:
        """Go on with `size` buckets. They keep their width if that many are enough."""
        if size < self._cells.shape[2] and not _is_used(self._cells[:, :, size:]).any():
            self._cells = self._cells[:, :, :size]
            return
        pairs = _merged(self._cells, np.arange(0, self._cells.shape[2], 2))
        self._cells = self._cells[:, :, :size]
        self._cells[:] = _EMPTY
        self._cells[:, :, : pairs.shape[2]] = pairs
        self.width *= 2


class Blocks:
    """Turns rows into arrays, some thousands of rows at a time."""

    def __init__(self, take: Callable[[Block], None]) -> None:
        self._take = take
        self._alike: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
        self._size = 0

    def add(self, row: Line) -> None:
        self._alike[tuple(row)].append(list(row.values()))
        self._size += len(row)
        if self._size >= _CHUNK_VALUES:
            self.flush()

    def flush(self) -> None:
        alike, self._alike, self._size = self._alike, defaultdict(list), 0
        for keys, rows in alike.items():  # The first has the lowest step.
            values = _as_table(rows).T
            self._take(Block(keys, values[keys.index("step")], values))


def fill(tables: Iterable[Buckets], rows: Iterator[Line]) -> None:
    def take(block: Block) -> None:
        for table in tables:
            table.add(block)

    blocks = Blocks(take)
    for row in rows:
        blocks.add(row)
    blocks.flush()


def _is_used(cells: Floats) -> NDArray[np.bool_]:
    return np.asarray((cells[COUNT] > 0) | (cells[BROKEN] >= 0))


def _merged(cells: Floats, starts: NDArray[np.intp]) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        fields = zip(_MERGES, cells, strict=True)
        return np.array([merge.reduceat(field, starts, axis=1) for merge, field in fields])


def _whole(steps: Floats) -> list[int]:
    return list(map(int, steps.tolist()))


def _rounding(lows: Floats, highs: Floats) -> Callable[[Floats], list[float]]:
    """Six digits keep the file small. A curve that hardly moves would show them as stairs."""
    low, high = float(lows.min(initial=np.inf)), float(highs.max(initial=-np.inf))
    size = max(abs(low), abs(high))
    digits = 17 if size > 1e300 else 6 if high - low > size / 100 else 10
    return lambda values: [float(f"{each:.{digits}g}") for each in values.tolist()]


def _as_table(rows: list[list[Any]]) -> Floats:
    try:
        table = np.array(rows, dtype=np.float64)  # It reads "NaN" and "Infinity" too.
        if table.ndim == 2:
            return table
    except (ValueError, TypeError):
        pass
    return np.array([[number(each) for each in row] for row in rows], dtype=np.float64)
