"""Numbers as people, spreadsheets and loggers write them."""

import math
import re
from collections.abc import Iterable

_MISSING = {"", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "null", "none"}
_NOT_A_NUMBER = {"#num!", "#div/0!"}
_WRAPPED = re.compile(r"""(?:tensor|np\.float\d+)\((.*?)(?:,.*)?\)|="(.*)"|'(.*)""")
_SPACERS = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3})")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_LAST_MARK = re.compile(r"([.,])\d*(?:e[+-]?\d+)?$")


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Infer the decimal mark from the first unambiguous cell. `1,234` is ambiguous."""
    ambiguous = None
    for text in map(_normalized, cells):
        last = _LAST_MARK.search(text)
        if last and _AMBIGUOUS.fullmatch(text):
            ambiguous = ambiguous or last[1]
        elif last and text.count(last[1]) == 1:
            return last[1]
    return ambiguous if ambiguous and ambiguous != delimiter else "."


def parse_number(cell: str, mark: str) -> float | None:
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
