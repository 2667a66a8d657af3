"""Reads one metrics file as it grows, and finds the rows of any steps again."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stepwatch.report.buckets import Span
from stepwatch.run_folder.growing import GrowingFile
from stepwatch.verdict.history import Line, parse_record, seek_row, time_of, warn_of_damage


class RowListener(Protocol):
    def add(self, row: Line) -> None:
        """Take the row of a later step than all so far."""

    def go_back(self, row: Line) -> None:
        """Forget the rows from this one's step on. `Rows.within` still has them."""


@dataclass
class _Stretch:
    """Lines whose steps never go back. A resume from an earlier step begins a new stretch."""

    offset: int
    first_step: int
    end: int = 0
    began: float = math.inf
    """The time of its first row that is not an earlier one written again."""


class Rows:
    def __init__(self, path: Path) -> None:
        self.file = GrowingFile(path)
        self._stretches: list[_Stretch] = []
        self._latest: Line | None = None
        self._newest_time = -math.inf

    @property
    def version(self) -> int:
        """It changes whenever a resume replaces rows."""
        return len(self._stretches)

    @property
    def last_step(self) -> int:
        return self._latest["step"] if self._latest else -1

    def read_new(self, size: int, deadline: float, *listeners: RowListener) -> bool:
        """Tell the listeners each new row. Return false if the deadline came before the end."""
        held: Line | None = None  # The next line may be the same row again, with more keys.
        damaged, is_done = 0, True

        def pass_on(row: Line | None) -> None:
            if row:
                for listener in listeners:
                    listener.add(row)

        for offset, text in self.file.new_lines(size):
            if (row := parse_record(text)) is None:
                damaged += bool(text.strip())
                continue
            is_rewrite = self._latest is not None and is_same_row(row, self._latest)
            goes_back = row["step"] <= self.last_step
            if not (is_rewrite and held):
                pass_on(held)
                for listener in listeners if goes_back else ():
                    listener.go_back(row)
            if not self._stretches or (goes_back and not is_rewrite):
                self._stretches.append(_Stretch(offset, row["step"]))
            self._note(held := row)
            if time.monotonic() > deadline:
                is_done = False
                break
        pass_on(held)
        warn_of_damage(self.file.path, damaged)
        return is_done

    def within(self, span: Span, as_of: float = math.inf) -> Iterator[Line]:
        """Yield the rows of some steps, in order. Ignore the resumes that came after `as_of`."""
        known = self._stretches[:1] + [e for e in self._stretches[1:] if e.began <= as_of]
        parts, floor = [], math.inf
        for stretch in reversed(known):
            last = min(span.last, floor - 1)
            if max(stretch.first_step, span.first) <= last:
                parts.append((stretch, Span(span.first, last)))
            floor = min(floor, stretch.first_step)
        for stretch, part in reversed(parts):
            lines = self._lines(stretch, part)
            for _, same_step in itertools.groupby(lines, lambda each: each["step"]):
                yield list(same_step)[-1]

    def was_replaced(self, step: int, as_of: float) -> bool:
        """Return whether a resume after `as_of` went back to before a step."""
        return any(as_of < e.began < math.inf and e.first_step <= step for e in self._stretches[1:])

    def _note(self, row: Line) -> None:
        stretch, at = self._stretches[-1], time_of(row)
        stretch.end, self._latest = self.file.offset, row
        if at > self._newest_time:
            self._newest_time, stretch.began = at, min(stretch.began, at)

    def _lines(self, stretch: _Stretch, span: Span) -> Iterator[Line]:
        with self.file.path.open("rb") as file:
            offset = seek_row(file, stretch.offset, stretch.end, lambda e: e["step"] >= span.first)
            for text in file:
                offset += len(text)
                row = parse_record(text)
                if offset > stretch.end or (row and row["step"] > span.last):
                    return
                if row:
                    yield row


def is_same_row(row: Line, other: Line) -> bool:
    """A step's row is written again with each further metric, under the same time."""
    return row["step"] == other["step"] and row.get("time") == other.get("time")
