"""What the reader of each format returns: named values, row by row."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stepwatch.replay.columns import matches, snake

_KEY_COLUMNS = ("key", "metric", "tag", "metric_name", "name")


class Row(NamedTuple):
    place: str
    """Where an error is, such as `line 3`."""
    values: Mapping[str, Any]


class Log(NamedTuple):
    rows: list[Row]
    names: dict[str, int]
    """How many rows have a value for each name."""
    delimiter: str | None = None
    """Set for a table, whose numbers may have decimal commas."""
    repeats_steps: bool = False
    """Whether one series may well show a step twice, as a progress bar does."""


def log_of(rows: Iterable[Row], names: Iterable[str] = (), **options: Any) -> Log:
    rows = list(rows)
    counts = Counter(dict.fromkeys(names, 0))
    counts.update(k for row in rows for k, value in row.values.items() if value not in ("", None))
    return Log(rows, dict(counts), **options)


def long_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the key and value columns of a table with one metric in each row, as MLflow's."""
    by_snake = {snake(name): name for name in names}
    key = next((by_snake[each] for each in _KEY_COLUMNS if each in by_snake), None)
    return (key, by_snake["value"]) if key and "value" in by_snake else None


def widened(log: Log, loss: str | None) -> Log:
    """Give each metric of a long table a column of its own. `loss` is the user's choice."""
    columns = long_columns(log.names)
    if columns is None:
        return log
    key, value = columns
    has_one_metric = len({str(row.values.get(key)) for row in log.rows}) == 1
    if (found := matches("loss", log.names, loss)) and (found != [value] or has_one_metric):
        return log
    rows = (
        Row(place, {k: v for k, v in row.items() if k not in columns} | {str(row[key]): row[value]})
        for place, row in log.rows
        if key in row and value in row
    )
    return log_of(rows, delimiter=log.delimiter)
