"""Reads CSV, as spreadsheets and training loggers write it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from stepwatch.replay.columns import Columns, matches, no_column, snake, split_run
from stepwatch.replay.log import Log, Row, log_of, long_columns
from stepwatch.utils.errors import ConfigError, unknown

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 100
_HAS_VALUE = re.compile(r"""[\s:=]['"]?-?\d*\.\d|[:=]\s*['"]?\d""")
_Line = tuple[int, list[str]]


class NoHeaderError(ConfigError):
    """The text may be no table at all."""


def read_table(text: str, chosen: Columns) -> Log:
    delimiter, header_line, header = _find_header(text, chosen)
    body = [
        (number, cells)
        for number, cells in _lines(text, delimiter)
        if number > header_line and cells != header
    ]
    if body and len(body[-1][1]) < len(header) and not text.endswith(("\n", "\r")):
        body.pop()  # Still being written, or cut off by a kill.
    place = header.index(_steps(header, chosen)[0])
    while body and not re.search(r"^\W*\d", "".join(body[-1][1][place : place + 1])):
        body.pop()  # Totals and notes.
    for number, cells in body:
        if any(cells[len(header) :]):
            raise ConfigError(f"line {number} has {len(cells)} cells, and the header {len(header)}")
    # Two columns of one name are two series.
    names = [
        f"{name} ({at + 1})" if name and header.count(name) > 1 else name
        for at, name in enumerate(header)
    ]
    rows = (Row(f"line {n}", dict(zip(names, cells, strict=False))) for n, cells in body)
    return log_of(rows, names, delimiter=delimiter)


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip(" \t\x1a\ufeff\N{NO-BREAK SPACE}") for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise NoHeaderError(f"line {reader.line_num}: {error}") from None


def _steps(cells: list[str], chosen: Columns) -> list[str]:
    epochs = [each for each in cells if snake(each) == "epoch" and not chosen.step]
    return matches("step", cells, chosen.step) or epochs


def _find_header(text: str, chosen: Columns) -> tuple[str, int, list[str]]:
    """Find the first row that names a step and a loss column, and has numbers under it."""
    nearest: list[str] = []
    for delimiter in _DELIMITERS:
        lines = list(islice(_lines(text, delimiter), _MAX_TITLE_ROWS))
        headers = []
        for number, cells in lines:
            steps, losses = _steps(cells, chosen), matches("loss", cells, chosen.loss)
            # In a line of a text log, the step and the loss come with their values.
            is_text = any(map(_HAS_VALUE.search, (split_run(e)[1] for e in steps + losses)))
            if steps and (long_columns(cells) or (losses and steps != losses and not is_text)):
                headers.append((delimiter, number, cells))
            elif headers and any(re.fullmatch(r"[\d.,]+", cell) for cell in cells):
                break
            nearest = max(nearest, cells, key=len)
        if headers:  # Take the last, because a title row may mention steps and losses too.
            return headers[-1]
    for role in ("step", "loss"):
        if not matches(role, nearest, name := getattr(chosen, role)):
            error = unknown("column", name, nearest) if name else no_column(role, nearest)
            raise NoHeaderError(str(error))
    raise NoHeaderError("there is no header with a step column and a loss column")
