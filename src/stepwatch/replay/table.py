"""Reads a curve from CSV, as spreadsheets and training loggers write it."""

import contextlib
import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from stepwatch.replay.alarms import Point, point_of
from stepwatch.utils.errors import ConfigError, unknown

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 100
_TRAIN = "(train_|training_|trainer_)?"
# For each column, patterns from the most to the least specific. They match names in snake case.
_PATTERNS = {
    "step": ("step", f"{_TRAIN}(global_?)?steps?", "iter(ation)?s?", ".*step.*"),
    "loss": (f"{_TRAIN}loss_step", f"{_TRAIN}loss(_train)?", ".*loss.*"),
    "grad_norm": (
        f"{_TRAIN}grad(ient)?_?norm(_step)?",
        "grad_.*_norm_total(_step)?",
        "(.*_)?(g|(total_)?grad(ient)?_?|total_)norm",
    ),
}
_EXCLUDED = re.compile(
    r"(^|_)(val|valid|validation|eval|test|epoch|scale|min|max|time|per)(_|$)|(valid|val|eval)loss"
)

_Line = tuple[int, list[str]]

_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "null", "none"}
_NOT_A_NUMBER = {"#num!", "#div/0!"}
_WRAPPED = re.compile(r"""(?:tensor|np\.float\d+)\((.*?)(?:,.*)?\)|="(.*)"|'(.*)""")
_SPACERS = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_LAST_MARK = re.compile(r"([.,])\d*(?:e[+-]?\d+)?$")


class Columns(NamedTuple):
    step: str | None = None
    loss: str | None = None
    grad_norm: str | None = None

    def or_else(self, usual: "Columns") -> "Columns":
        return Columns(*(own or other for own, other in zip(self, usual, strict=True)))


def read_table(text: str, chosen: Columns) -> tuple[list[Point], Columns]:
    delimiter, header_line, header = _find_header(text, chosen)
    places = [_column_index(role, header, name) for role, name in chosen._asdict().items()]
    body = [
        (number, cells)
        for number, cells in _lines(text, delimiter)
        if number > header_line and cells != header
    ]
    if body and len(body[-1][1]) < len(header) and not text.endswith(("\n", "\r")):
        body.pop()  # Still being written, or cut off by a kill.
    mark = _decimal_mark(
        (_cell(cells, place) for _, cells in body for place in places[1:]), delimiter
    )
    while body and not re.search(r"^\W*\d", _cell(body[-1][1], places[0])):
        body.pop()  # Totals and notes.
    points = [_point(line, header, places, mark) for line in body]
    _refuse_steps_within_epochs(body, header, points)
    names = Columns(*(None if place is None else header[place] for place in places))
    return [point for point in points if point], names


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip(" \t\x1a\ufeff\N{NO-BREAK SPACE}") for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ConfigError(f"line {reader.line_num}: {error}") from None


def _find_header(text: str, chosen: Columns) -> tuple[str, int, list[str]]:
    """Find the first row that names a step and a loss column, and has numbers under it."""
    nearest: list[str] = []
    for delimiter in _DELIMITERS:
        lines = list(islice(_lines(text, delimiter), _MAX_TITLE_ROWS))
        headers = []
        for number, cells in lines:
            steps = _matches("step", cells, chosen.step)
            losses = _matches("loss", cells, chosen.loss)
            if steps and losses and steps != losses:
                headers.append((delimiter, number, cells))
            elif headers and any(re.fullmatch(r"[\d.,]+", cell) for cell in cells):
                break
            nearest = max(nearest, cells, key=len)
        if headers:  # Take the last, because a title row may mention steps and losses too.
            return headers[-1]
    for role in ("step", "loss"):
        if not _matches(role, nearest, name := getattr(chosen, role)):
            if name:
                raise ConfigError(unknown("column", name, nearest))
            shown = ", ".join(nearest[:20])[:300]
            raise ConfigError(f"there is no {role} column among: {shown}. Name it with --{role}.")
    raise ConfigError("there is no header with a step column and a loss column")


def _snake(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _matches(role: str, header: Sequence[str], name: str | None) -> list[int]:
    names = [_snake(each) for each in header]
    if name:
        exact = [place for place, each in enumerate(header) if each == name]
        return exact or [place for place, each in enumerate(names) if each == _snake(name)]
    for pattern in _PATTERNS[role]:
        places = [
            place
            for place, each in enumerate(names)
            if re.fullmatch(pattern, each)
            and not _EXCLUDED.search(each)
            and not (role == "step" and ("loss" in each or "norm" in each))
        ]
        if places:
            return places
    return []


def _column_index(role: str, header: Sequence[str], name: str | None) -> int | None:
    places = _matches(role, header, name)
    if len(places) > 1:
        names = ", ".join(repr(header[place]) for place in places)
        raise ConfigError(
            f"{names} could each be the {role}. Choose with --{role.replace('_', '-')}."
        )
    if name and not places:
        raise ConfigError(unknown("column", name, header))
    return places[0] if places else None


def _cell(cells: Sequence[str], place: int | None) -> str:
    return cells[place] if place is not None and place < len(cells) else ""


def _point(line: _Line, header: list[str], places: list[int | None], mark: str) -> Point | None:
    number, cells = line
    if any(cells[len(header) :]):
        raise ConfigError(f"line {number} has {len(cells)} cells, and the header {len(header)}")
    values = []
    for place in places:
        try:
            values.append(_parse_number(_cell(cells, place), mark))
        except ValueError:
            raise ConfigError(
                f"line {number}: {_cell(header, place)!r} is {_cell(cells, place)!r}, which is not "
                f"a number with {mark!r} as its decimal mark"
            ) from None
    step, loss, norm = values
    if loss is None and norm is None:
        return None
    if step is None or not step.is_integer():
        raise ConfigError(
            f"line {number}: the step {_cell(cells, places[0])!r} is not a whole number"
        )

    def other(key: str) -> float | None:
        with contextlib.suppress(ValueError):  # No such column, or no number in it.
            return _parse_number(_cell(cells, header.index(key)), mark)
        return None

    return point_of(int(step), loss, norm, other)


def _refuse_steps_within_epochs(
    body: Sequence[_Line], header: Sequence[str], points: Sequence[Point | None]
) -> None:
    """Reject a step column that restarts in each epoch, as later epochs would replace the first.

    A resume is not rejected, because its epoch does not rise as its step goes back.
    """
    place = next(iter(_matches("epoch", header, "epoch")), None)
    last = None
    for (number, cells), point in zip(body, points, strict=True):
        if point and _cell(cells, place).isdecimal():
            epoch = int(_cell(cells, place))
            if last and epoch > last[0] and point.step < last[1]:
                raise ConfigError(
                    f"line {number}: the step starts again in a new epoch. "
                    "Use --step to name a column that counts the steps of the whole run."
                )
            last = epoch, point.step


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Infer the decimal mark from the first unambiguous cell. `1,234` is ambiguous."""
    ambiguous = None
    for text in map(_normalized, cells):
        last = _LAST_MARK.search(text)
        if last and _AMBIGUOUS.fullmatch(text):
            ambiguous = ambiguous or last[1]
        elif last and text.count(last[1]) == 1:
            return last[1]
    return ambiguous if ambiguous and ambiguous != delimiter else "."


def _parse_number(cell: str, mark: str) -> float | None:
    """Return a cell's number, or `None` if it is empty. Raise `ValueError` for anything else."""
    text = _normalized(cell)
    if text in _MISSING:
        return None
    if text in _NOT_A_NUMBER:
        return math.nan
    group = "," if mark == "." else "."
    if group in text:
        if not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?", text):
            raise ValueError(cell)
        text = text.replace(group, "")
    return float(text.replace(mark, "."))


def _normalized(cell: str) -> str:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    if text.startswith("(") and text.endswith(")"):  # Accounting format for a negative number.
        text = f"-{text[1:-1]}"
    return _SPACERS.sub("", text)
