"""Tracks a modifier's progress from its `start` to its `end`."""

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from stepwatch.api.clock import Clock
from stepwatch.api.interval import Interval, parse_interval
from stepwatch.api.run import Run
from stepwatch.utils.errors import ConfigError

_EPS = 1e-9
_BEGINNING = Interval(0, "ba")
_ZERO = re.compile(r"\s*0+(\.0*)?\s*(ba|ep|sp|tok|dur|s)?\s*")
_EPOCHS = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*ep\s*")
_UNITS = ("ba", "ep", "sp", "tok", "dur", "s")


def parse_time(value: object) -> Interval:
    """Parse a point in a run. Unlike an interval, it may be zero or a fraction of an epoch."""
    if _ZERO.fullmatch(str(value)):
        return _BEGINNING
    if epochs := _EPOCHS.fullmatch(str(value)):
        return Interval(float(epochs[1]), "ep")
    if isinstance(value, float) and value % 1:
        raise ConfigError(f"a bare number counts steps; did you mean '{value}ep' or '{value}dur'?")
    return parse_interval(value)


def _checked(value: object) -> int | str:
    time = parse_time(value)
    return int(time.amount) if time.unit == "ba" else str(time)


if TYPE_CHECKING:
    Time: TypeAlias = int | str
else:
    Time = Annotated[
        Any,
        pydantic.PlainValidator(_checked),
        pydantic.WithJsonSchema({"type": ["integer", "string"]}),
    ]


def reading(clock: Clock, unit: str) -> float:
    """Return how much training is complete, in `unit`. Only valid between two steps."""
    epochs = clock.epochs_done
    readings = {
        "ba": clock.step,
        "ep": clock.epoch if epochs is None else epochs,
        "sp": clock.samples,
        "tok": clock.tokens,
        "dur": clock.progress,
        "s": clock.elapsed_s,
    }
    return readings[unit] or 0


def has_reached(clock: Clock, time: Interval) -> bool:
    return reading(clock, time.unit) + _EPS >= time.amount


def check_measurable(run: Run, owner: str, times: Iterable[int | str]) -> None:
    """Raise for a time that can never be reached, which would silently disable the modifier."""
    clock = run.clock
    for time in times:
        amount, unit = parse_time(time)
        has_length = clock.total_steps or (clock.total_epochs and clock.batches_per_epoch)
        if unit == "dur" and not has_length:
            cause = "the run's length is unknown"
        elif unit == "ep" and run.step_starts_after_forward:
            cause = "epochs are known only in a trainer or with watch.batches()"
        elif unit == "ep" and amount % 1 and not clock.batches_per_epoch:
            cause = "the length of an epoch is unknown"
        elif {"sp": clock.samples, "tok": clock.tokens}.get(unit, 0) is None:
            cause = f"the {'samples' if unit == 'sp' else 'tokens'} of a batch cannot be counted"
        else:
            continue
        raise ConfigError(f"{owner} cannot schedule {time}, because {cause}. Give it in steps.")


class Timeline:
    """Depends only on the clock, which all ranks share, so that all ranks act at the same step."""

    def __init__(self, start: int | str, end: int | str | None, update: int | str | None) -> None:
        self.phase: Literal["waiting", "on", "ended"] = "waiting"
        self._start = parse_time(start)
        self._end = None if end is None else parse_time(end)
        self._update = parse_time(update or 1)
        self._origins: dict[str, float] = {}
        self._updates = -1

    @property
    def first_step(self) -> int:
        return int(self._origins["ba"]) + 1

    def is_past_start(self, clock: Clock) -> bool:
        return has_reached(clock, self._start)

    def is_past_end(self, clock: Clock) -> bool:
        return self._end is not None and has_reached(clock, self._end)

    def begin(self, clock: Clock) -> None:
        """Record the start in every unit, because `end` and `update` may use other units."""
        self.phase = "on"
        is_from_beginning = self._start == _BEGINNING
        self._origins = {unit: 0 if is_from_beginning else reading(clock, unit) for unit in _UNITS}
        self._origins[self._start.unit] = self._start.amount

    def take_update(self, clock: Clock) -> bool:
        """Return whether another `update` interval has passed since the last call."""
        amount, unit = self._update
        # Count the intervals: testing a float's remainder would miss some.
        passed = math.floor((reading(clock, unit) - self._origins[unit]) / amount + _EPS)
        is_due, self._updates = passed > self._updates, passed
        return is_due

    def progress(self, clock: Clock) -> float:
        if self._end is None:
            return 0.0
        amount, unit = self._end
        origin = self._origins[unit]
        return min(1.0, max(0.0, (reading(clock, unit) - origin) / (amount - origin)))

    def state_dict(self) -> dict[str, Any]:
        return {"phase": self.phase, "origins": self._origins, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.phase, self._origins = state["phase"], dict(state["origins"])
        self._updates = state["updates"]
