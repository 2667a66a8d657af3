"""Schedules, which select the steps at which a callback acts."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import pydantic

from stepwatch.api.clock import Clock
from stepwatch.api.interval import parse_interval
from stepwatch.utils.errors import ArgumentError, ConfigError, Problem, unknown
from stepwatch.utils.imports import import_object, import_path, is_import_path

_READING_OF_UNIT = {
    "ep": "epoch",
    "sp": "samples",
    "tok": "tokens",
    "s": "elapsed_s",
    "dur": "progress",
}
# Keeps 0.3 / 0.1 from rounding down to 2.
_EPS = 1e-9


class Moment(NamedTuple):
    """The input of `Schedule.fires`. Except for the ranks, it is the same on every rank.

    Attributes:
        step: The step to decide on. Steps count from 1.
        clock: The run's counters.
        rank: This process's rank.
        local_rank: This process's rank on its node.
        warn: A function that logs a warning once per run.
    """

    step: int
    clock: Clock
    rank: int
    local_rank: int
    warn: Callable[[str], None]


class Schedule(ABC):
    """The base class of every schedule: a rule that selects steps.

    Combine schedules with `&`, `|` and `~`. In a callback, evaluate a schedule with
    `run.due(schedule)`. To write your own, override `fires`.

    A field annotated with the type alias `stepwatch.When` accepts any of these, and converts it to
    a `Schedule`:

    - A number of steps, such as `100`. It means `Every(100)`.
    - A time string, such as `100ba`, `1ep`, `5e4sp`, `2e9tok`, `0.1dur` or `1h20m`, or a
      `timedelta`. These also mean `Every(...)`.
    - A `Schedule` object.
    - The name `never` or `always`.
    - A mapping with one key, from a schedule's name to its arguments, such as
      `{"elapsed": "30min"}`. The names are `every`, `fixed`, `elapsed`, `global_rank`,
      `local_rank`, `all_of`, `any_of` and `not`.
    - The import path of your own subclass, alone or as the key of such a mapping.
    """

    @abstractmethod
    def fires(self, moment: Moment) -> bool:
        """Return whether the step is selected. Repeated calls for one step must agree.

        Args:
            moment: The step, the clock and the rank.
        """

    def spec(self) -> Any:
        """Return this schedule as plain data, in the form that a configuration file uses."""
        return import_path(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints, as plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the state on a resume.

        Args:
            state: What `state_dict` returned.
        """

    def __and__(self, other: "Schedule | int | str") -> "Schedule":
        return AllOf(self, _operand(other))

    def __or__(self, other: "Schedule | int | str") -> "Schedule":
        return AnyOf(self, _operand(other))

    def __invert__(self) -> "Schedule":
        return Not(self)

    __rand__ = __and__
    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<Schedule {self.spec()}>"


def _operand(value: Schedule | int | str) -> Schedule:
    return value if isinstance(value, Schedule) else Every(value)


def _whole_number(name: str, value: object, least: int) -> int:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not least <= value < math.inf or value % 1:  # type: ignore[operator]
        raise ConfigError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)  # type: ignore[call-overload, no-any-return]


class Never(Schedule):
    """Selects no step."""

    def fires(self, moment: Moment) -> bool:
        return False

    def spec(self) -> Any:
        return "never"


class Always(Schedule):
    """Selects every step."""

    def fires(self, moment: Moment) -> bool:
        return True

    def spec(self) -> Any:
        return "always"


class Every(Schedule):
    """Selects each step that completes another interval.

    Args:
        interval: A number of steps, a `timedelta`, or a time string such as `100ba` (steps), `1ep`
            (epochs), `5e4sp` (samples), `2e9tok` (tokens), `0.1dur` (a fraction of the run) or
            `30min` (wall time).
    """

    def __init__(self, interval: int | str | timedelta) -> None:
        self.interval = parse_interval(interval)

    def fires(self, moment: Moment) -> bool:
        amount, unit = self.interval
        if unit == "ba":
            return moment.step > 0 and moment.step % amount == 0
        reading = _READING_OF_UNIT[unit]
        before = getattr(moment.clock.previous, reading) or 0
        after = getattr(moment.clock.latest, reading)
        if after is None:
            moment.warn(
                f"the schedule '{self.interval}' cannot fire: this run cannot measure {reading}"
            )
            return False
        if isinstance(after, int):
            return bool(after // amount > before // amount)
        return bool(math.floor(after / amount + _EPS) > math.floor(before / amount + _EPS))

    def spec(self) -> Any:
        return self.interval.amount if self.interval.unit == "ba" else str(self.interval)


class Fixed(Schedule):
    """Selects one window of consecutive steps. `Fixed(2, 3)` selects steps 3, 4 and 5.

    Args:
        warmup_steps: The number of steps before the window, 0 or more.
        active_steps: The number of steps in the window, 1 or more.
    """

    def __init__(self, warmup_steps: int, active_steps: int) -> None:
        self.warmup_steps = _whole_number("warmup_steps", warmup_steps, 0)
        self.active_steps = _whole_number("active_steps", active_steps, 1)

    def fires(self, moment: Moment) -> bool:
        return 0 < moment.step - self.warmup_steps <= self.active_steps

    def spec(self) -> Any:
        return {"fixed": {"warmup_steps": self.warmup_steps, "active_steps": self.active_steps}}


class Elapsed(Schedule):
    """Selects the first step, then a step whenever enough wall time has passed since the last one.

    Args:
        interval: The minimum wall time between two selected steps, as a time string such as `30min`
            or as a `timedelta`.
    """

    def __init__(self, interval: str | timedelta) -> None:
        self.interval = parse_interval(interval)
        if self.interval.unit != "s":
            raise ConfigError(f"Elapsed takes wall time, such as '30min'; got {interval!r}")
        self._fired_step: int | None = None
        self._fired_s = 0.0
        self._asked_step: int | None = None

    def fires(self, moment: Moment) -> bool:
        if moment.step != self._asked_step:
            self._asked_step = moment.step
            now = moment.clock.elapsed_s
            is_new_run = self._fired_step is None or moment.step < self._fired_step
            if is_new_run or now - self._fired_s >= self.interval.amount:
                self._fired_step, self._fired_s = moment.step, now
        return moment.step == self._fired_step

    def spec(self) -> Any:
        return {"elapsed": str(self.interval)}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._fired_step, "elapsed_s": self._fired_s}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fired_step = self._asked_step = state["step"]
        self._fired_s = state["elapsed_s"]


class _OnRanks(Schedule):
    def __init__(self, *ranks: int) -> None:
        if not ranks:
            raise ConfigError(f"{type(self).__name__} needs at least one rank")
        self.ranks = tuple(_whole_number("a rank", rank, 0) for rank in ranks)


class GlobalRank(_OnRanks):
    """Selects every step, but only on the given ranks.

    Args:
        *ranks: One or more global ranks.
    """

    def fires(self, moment: Moment) -> bool:
        return moment.rank in self.ranks

    def spec(self) -> Any:
        return {"global_rank": list(self.ranks)}


class LocalRank(_OnRanks):
    """Selects every step, but only on the given ranks of each node.

    Args:
        *ranks: One or more local ranks.
    """

    def fires(self, moment: Moment) -> bool:
        return moment.local_rank in self.ranks

    def spec(self) -> Any:
        return {"local_rank": list(self.ranks)}


class _Combined(Schedule):
    def __init__(self, *parts: Schedule) -> None:
        if not parts:
            raise ConfigError("there are no schedules to combine")
        self.parts = parts

    def _answers(self, moment: Moment) -> list[bool]:
        # No short circuit: a part with state must see the same steps on every rank.
        return [part.fires(moment) for part in self.parts]

    def state_dict(self) -> dict[str, Any]:
        states = {str(index): part.state_dict() for index, part in enumerate(self.parts)}
        return {index: state for index, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, part in enumerate(self.parts):
            if str(index) in state:
                part.load_state_dict(state[str(index)])


class AllOf(_Combined):
    """Selects the steps that all of its parts select, like `a & b`."""

    def fires(self, moment: Moment) -> bool:
        return all(self._answers(moment))

    def spec(self) -> Any:
        return {"all_of": [part.spec() for part in self.parts]}


class AnyOf(_Combined):
    """Selects the steps that any of its parts selects, like `a | b`."""

    def fires(self, moment: Moment) -> bool:
        return any(self._answers(moment))

    def spec(self) -> Any:
        return {"any_of": [part.spec() for part in self.parts]}


class Not(_Combined):
    """Selects the steps that another schedule does not select, like `~a`."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)

    def fires(self, moment: Moment) -> bool:
        return not self.parts[0].fires(moment)

    def spec(self) -> Any:
        return {"not": self.parts[0].spec()}


SCHEDULES: dict[str, type[Schedule]] = {
    "never": Never,
    "always": Always,
    "every": Every,
    "fixed": Fixed,
    "elapsed": Elapsed,
    "global_rank": GlobalRank,
    "local_rank": LocalRank,
    "all_of": AllOf,
    "any_of": AnyOf,
    "not": Not,
}
_COMBINING = ("all_of", "any_of", "not")


def follows(when: object, *units: str) -> bool:
    """Whether a schedule is known to be made only of intervals in these units."""
    schedule = as_schedule(when)
    if type(schedule) in (AllOf, AnyOf, Not):
        return all(follows(part, *units) for part in vars(schedule)["parts"])
    if type(schedule) in (Every, Elapsed):
        return vars(schedule)["interval"].unit in units
    return type(schedule) in (Never, Always, Fixed)


def as_schedule(value: object) -> Schedule:
    """Convert anything that `When` accepts to a schedule. `Schedule` lists the forms."""
    if isinstance(value, Schedule):
        return value
    if isinstance(value, str) and value[:1].isalpha():
        return _build(value, None)
    if not isinstance(value, Mapping):
        return Every(value)  # type: ignore[arg-type]
    if len(value) != 1:
        raise ConfigError("a schedule has exactly one key; combine several with all_of or any_of")
    ((name, arguments),) = value.items()
    return _under_key(str(name), lambda: _build(name, arguments))


def _under_key(key: str | int, build: Callable[[], Schedule]) -> Schedule:
    try:
        return build()
    except ArgumentError as error:
        raise ArgumentError([problem.under(key) for problem in error.problems]) from None
    except ConfigError as error:
        raise ArgumentError([Problem((key,), str(error))]) from None


def _build(name: str, arguments: Any) -> Schedule:
    cls = import_object(name) if is_import_path(name) else SCHEDULES.get(name)
    if cls is None:
        raise ConfigError(unknown("schedule", name, SCHEDULES))
    if not (isinstance(cls, type) and issubclass(cls, Schedule)):
        raise ConfigError(f"{name} is not a subclass of stepwatch.Schedule")

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    if isinstance(arguments, list | tuple):
        args = list(arguments)
        if name in _COMBINING:
            args = [_under_key(i, lambda: as_schedule(part)) for i, part in enumerate(args)]  # noqa: B023
    elif name in _COMBINING:
        args = [as_schedule(arguments)]
    elif isinstance(arguments, Mapping):
        kwargs = dict(arguments)
    elif arguments is not None:
        args = [arguments]

    signature = inspect.signature(cls)
    if list(signature.parameters) == ["ranks"] and list(kwargs) == ["ranks"]:
        return _build(name, kwargs["ranks"])
    for key in kwargs:
        if key not in signature.parameters:
            raise ArgumentError([Problem((key,), unknown("argument", key, signature.parameters))])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"{name}: {error}") from None
    return cls(*args, **kwargs)


JSON_SCHEMA = {
    "title": "schedule",
    "anyOf": [
        {"type": "integer", "minimum": 1},
        {"type": "string"},
        {
            "type": "object",
            "minProperties": 1,
            "maxProperties": 1,
            "propertyNames": {"anyOf": [{"enum": list(SCHEDULES)}, {"pattern": "[.:]"}]},
        },
    ],
}

if TYPE_CHECKING:
    When: TypeAlias = Schedule | int | str
else:
    When = Annotated[
        Any, pydantic.PlainValidator(as_schedule), pydantic.WithJsonSchema(JSON_SCHEMA)
    ]
