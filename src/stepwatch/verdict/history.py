"""Reads a run's rows from last to first, which shows the rows that a resume has replaced."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepwatch.run_folder.readers import lines_backwards
from stepwatch.run_folder.strict_json import NON_FINITE
from stepwatch.utils.messages import warn

Line = dict[str, Any]

_MOST_STEPS = 2**53


def rows_backwards(
    path: Path, on_read: Callable[[int], None] = lambda size: None
) -> Iterator[tuple[Line, bool]]:
    """Yield each step's row, newest first, and whether the row is still current.

    A row is no longer current if a later launch resumed from an earlier step.
    """
    floor: Line | None = None
    previous: Line | None = None
    damaged = 0
    for text in lines_backwards(path, on_read):
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        if not (isinstance(row, dict) and _is_step(row.get("step"))):
            damaged += bool(text.strip())
            continue
        # A step's row is written again with each further metric, under the same time.
        if not (_is_same(row, previous) or _is_same(row, floor)):
            is_current = floor is None or row["step"] < floor["step"]
            floor = row if is_current else floor
            yield row, is_current
        previous = row
    if damaged:
        warn(f"{path}: skipped {damaged} damaged line(s)")


def number(value: Any) -> float | None:
    """A row's value as a float, if it is one."""
    if isinstance(value, str):
        return NON_FINITE.get(value)
    return float(value) if isinstance(value, int | float) else None


def _is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < _MOST_STEPS


def _is_same(row: Line, other: Line | None) -> bool:
    return other is not None and (row["step"], row.get("time")) == (
        other["step"],
        other.get("time"),
    )
