"""Finds a run's latest evaluation, which may be much older than its latest rows."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from stepwatch.api.metrics import EVAL_LOSS, eval_loss_key
from stepwatch.run_folder.readers import lines_backwards
from stepwatch.verdict.history import Line, parse_record, time_of

_KEPT = 50
"""A rollback or a resume may have undone the latest ones."""
_SEARCHED_BYTES, _MOST_PARSED = 32 << 20, 2000
_SIGNS = (b'"eval', b'"val_', b'"val/', b'"valid')
"""Each evaluation's row has one of these, so no other row needs to be parsed."""


class Evaluations:
    """The latest values of each `eval/` metric. One set may be evaluated far more rarely."""

    def __init__(self, path: Path, end: int) -> None:
        self._rows: dict[str, deque[Line]] = defaultdict(lambda: deque(maxlen=_KEPT))
        lines = lines_backwards(path, end)
        near = itertools.takewhile(lambda each: each[0] >= end - _SEARCHED_BYTES, lines)
        texts = (text for _, text in near if any(map(text.__contains__, _SIGNS)))
        for text in reversed(list(itertools.islice(texts, _MOST_PARSED))):
            if row := parse_record(text):
                self.add(row)

    def add(self, row: Line) -> None:
        for key, value in _scores(row).items():
            rows = self._rows[key]
            if rows and rows[0]["step"] == row["step"]:
                rows.popleft()
            rows.appendleft({"step": row["step"], "time": row.get("time"), key: value})

    def names(self) -> list[str]:
        return list(self._rows)

    def newest_first(self, key: str, starts: list[Line]) -> Iterator[Line]:
        """Leave out those of the steps that a later launch went back on."""
        for row in self._rows.get(key, ()):
            later = (each for each in starts if each["time"] > time_of(row) > 0)
            if all(each["step"] >= row["step"] for each in later):
                yield row


def _scores(row: Line) -> Line:
    scores = {key: value for key, value in row.items() if key.startswith("eval/")}
    return scores | {EVAL_LOSS: row[key]} if (key := eval_loss_key(row)) else scores
