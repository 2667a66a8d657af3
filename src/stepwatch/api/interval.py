"""Time strings: `100ba`, `1ep`, `5e4sp`, `2e9tok`, `0.1dur`, `30min`, `1h20m`."""

import math
import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import pydantic

from stepwatch.utils.errors import ConfigError, unknown

_COUNTED = {"ba": "steps", "ep": "epochs", "sp": "samples", "tok": "tokens"}
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "m": 60, "sec": 1, "s": 1, "ms": 0.001}
_SPELLED_OUT = {
    "step": "ba",
    "batch": "ba",
    "epoch": "ep",
    "sample": "sp",
    "token": "tok",
    "day": "d",
    "hour": "h",
    "minute": "min",
    "second": "s",
}
_TERM = re.compile(r"\s*((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*")
_EXAMPLES = "a number of steps or a time string such as 100ba, 1ep, 5e4sp, 2e9tok, 0.1dur or 1h20m"


class Interval(NamedTuple):
    """An amount of training. The unit is `ba`, `ep`, `sp`, `tok`, `dur` or `s`."""

    amount: float
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:.15g}{self.unit}"


def parse_interval(value: object) -> Interval:
    """Parse a number of steps, a time string or a `timedelta`."""
    if isinstance(value, timedelta):
        interval = Interval(value.total_seconds(), "s")
    elif isinstance(value, str):
        interval = _parse_text(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        interval = Interval(value, "ba")
    else:
        raise ConfigError(f"expected {_EXAMPLES}, got {value!r}")

    if not 0 < interval.amount < math.inf:
        raise ConfigError(f"an interval must be finite and above zero, got {value!r}")
    if interval.unit in _COUNTED:
        if interval.amount != int(interval.amount):
            raise ConfigError(f"{value!r} is not a whole number of {_COUNTED[interval.unit]}")
        return Interval(int(interval.amount), interval.unit)
    if interval.unit == "dur" and interval.amount > 1:
        raise ConfigError(f"'dur' is a fraction of the run and cannot exceed 1, got {value!r}")
    return interval


def _parse_text(text: str) -> Interval:
    terms: list[Interval] = []
    position, lowered = 0, text.lower()
    while term := _TERM.match(lowered, position):
        terms.append(Interval(float(term[1].replace("_", "")), term[2]))
        position = term.end()
    if not terms or position < len(lowered):
        raise ConfigError(f"expected {_EXAMPLES}, got {text!r}")
    for _, unit in terms:
        _check_unit(unit, text)
    if all(unit in _SECONDS for _, unit in terms):
        return Interval(sum(amount * _SECONDS[unit] for amount, unit in terms), "s")
    if len(terms) > 1:
        raise ConfigError(f"only wall-clock units can be joined, as in 1h20m; got {text!r}")
    return Interval(terms[0].amount, terms[0].unit or "ba")


def _check_unit(unit: str, text: str) -> None:
    units = [*_COUNTED, "dur", *_SECONDS]
    if not unit or unit in units:
        return
    meant = next((short for word, short in _SPELLED_OUT.items() if unit.startswith(word)), None)
    hint = (
        f"unknown unit {unit!r}; did you mean {meant!r}?" if meant else unknown("unit", unit, units)
    )
    raise ConfigError(f"bad time string {text!r}: {hint}")


def as_seconds(value: Any) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    amount, unit = parse_interval(timedelta(seconds=value) if is_number else value)
    if unit != "s":
        raise ConfigError(f"expected seconds or wall time such as '3h50m', got {value!r}")
    return amount


if TYPE_CHECKING:
    Seconds: TypeAlias = float | str | timedelta
else:
    Seconds = Annotated[
        Any,
        pydantic.PlainValidator(as_seconds),
        pydantic.WithJsonSchema({"type": ["string", "number"]}),
    ]
