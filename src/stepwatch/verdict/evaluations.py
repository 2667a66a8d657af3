"""Finds a run's latest evaluation, which may be much older than its latest rows."""

import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from stepwatch.api.metrics import EVAL_LOSS, eval_loss_key
from stepwatch.run_folder.readers import lines_backwards
from stepwatch.verdict.history import Line, parse_record, time_of

_KEPT = 50
"""A rollback or a resume may have undone the latest ones."""
_SEARCHED_BYTES = 32 << 20
_SIGNS = (b'"eval', b'"val_', b'"val/', b'"valid')
"""Each evaluation's row has one of these, so no other row needs to be parsed."""


class Evaluations:
    """The latest rows that have an `eval/` metric or an evaluation loss."""

    def __init__(self, path: Path, end: int) -> None:
        lines = lines_backwards(path, end)
        near = itertools.takewhile(lambda each: each[0] >= end - _SEARCHED_BYTES, lines)
        rows = (parse_record(text) for _, text in near if any(map(text.__contains__, _SIGNS)))
        found = (each for row in rows if row and (each := _scores(row)))
        by_step = (next(same) for _, same in itertools.groupby(found, lambda row: row["step"]))
        self._rows = deque(itertools.islice(by_step, _KEPT), _KEPT)

    def add(self, row: Line) -> None:
        if scores := _scores(row):
            if self._rows and self._rows[0]["step"] == row["step"]:
                self._rows.popleft()
            self._rows.appendleft(scores)

    def newest_first(self, starts: list[Line]) -> Iterator[Line]:
        """Leave out those of the steps that a later launch went back on."""
        for row in self._rows:
            later = (each for each in starts if each["time"] > time_of(row) > 0)
            if all(each["step"] >= row["step"] for each in later):
                yield row


def _scores(row: Line) -> Line | None:
    scores = {key: value for key, value in row.items() if key.startswith("eval/")}
    if key := eval_loss_key(row):
        scores[EVAL_LOSS] = row[key]
    return {**scores, "step": row["step"], "time": row.get("time")} if scores else None
