"""Finds rows in a metrics file without reading all of it."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepwatch.run_folder.readers import lines_backwards, parse_line
from stepwatch.run_folder.strict_json import NON_FINITE
from stepwatch.utils.messages import warn

Line = dict[str, Any]

_MOST_STEPS = 2**53
_MOST_REWRITES = 20


def parse_record(text: bytes) -> Line | None:
    """Like `parse_line`, and a step that no chart could show counts as damage too."""
    record = parse_line(text)
    return record if record and 0 <= record["step"] < _MOST_STEPS else None


def warn_of_damage(path: Path, lines: int) -> None:
    if lines:
        warn(f"{path}: skipped {lines} damaged line(s)")


def rows_backwards(path: Path, end: int | None = None) -> Iterator[Line]:
    """Yield each step's last row, newest first, without the steps that a resume went back on."""
    floor, damaged = math.inf, 0
    for _, text in lines_backwards(path, end):
        if (row := parse_record(text)) is None:
            damaged += bool(text.strip())
        elif row["step"] < floor:
            floor = row["step"]
            yield row
    warn_of_damage(path, damaged)


def seek_row(file: BinaryIO, start: int, end: int, is_reached: Callable[[Line], bool]) -> int:
    """Bisect the lines from `start` to `end`. Go to the first for which `is_reached` holds."""

    def go_to_line(offset: int) -> int:
        if offset == start:
            return file.seek(start)
        file.seek(offset - 1)
        file.readline()
        return file.tell()

    def is_reached_at(offset: int) -> bool:
        go_to_line(offset)
        while file.tell() < end and (text := file.readline()):
            if row := parse_record(text):
                return is_reached(row)
        return True

    return go_to_line(start + bisect.bisect_left(range(start, end), True, key=is_reached_at))


def first_row_where(path: Path, is_reached: Callable[[Line], bool]) -> Line | None:
    """Return the row from which on `is_reached` holds."""
    with path.open("rb") as file:
        seek_row(file, 0, path.stat().st_size, is_reached)
        return next(filter(None, map(parse_record, file)), None)


def last_row_between(path: Path, begun: float, ended: float) -> Line | None:
    """Return the last row of the launch that ran between two times, even if it was replaced."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        end = seek_row(file, 0, path.stat().st_size, lambda row: time_of(row) >= ended)
    # The next launch may have written the row of its first step again, with that row's old time.
    lines = itertools.islice(lines_backwards(path, end), _MOST_REWRITES)
    rows = [row for _, text in lines if (row := parse_record(text)) and time_of(row) >= begun]
    return last_completed(sorted(rows, key=time_of, reverse=True))


def last_completed(rows: Iterable[Line]) -> Line | None:
    """Take rows newest first. A step that was cut off may have a row too, but with no loss."""
    latest = list(itertools.islice(rows, 2))
    return next((row for row in latest if "train/loss" in row), latest[0] if latest else None)


def time_of(row: Line) -> float:
    return number(row.get("time")) or 0.0


def number(value: Any) -> float | None:
    """A row's value as a float, if it is one."""
    if isinstance(value, str):
        return NON_FINITE.get(value)
    return float(value) if isinstance(value, int | float) else None
