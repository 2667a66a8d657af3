"""Turns what users write for "when" into a schedule."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import pydantic

from stepwatch.core import schedules
from stepwatch.core.errors import ArgumentError, ConfigError, Problem, unknown
from stepwatch.core.imports import import_object, is_import_path
from stepwatch.core.schedules import Schedule

SCHEDULES: dict[str, type[Schedule]] = {
    "never": schedules.Never,
    "always": schedules.Always,
    "every": schedules.Every,
    "fixed": schedules.Fixed,
    "elapsed": schedules.Elapsed,
    "global_rank": schedules.GlobalRank,
    "local_rank": schedules.LocalRank,
    "all_of": schedules.AllOf,
    "any_of": schedules.AnyOf,
    "not": schedules.Not,
}
_COMBINING = ("all_of", "any_of", "not")


def as_schedule(value: object) -> Schedule:
    """Read steps, a time string, a schedule's name, or `{name: arguments}`."""
    if isinstance(value, Schedule):
        return value
    if isinstance(value, str) and value[:1].isalpha():
        return _build(value, None)
    if not isinstance(value, Mapping):
        return schedules.Every(value)  # type: ignore[arg-type]
    if len(value) != 1:
        raise ConfigError("a schedule has exactly one key; combine several with all_of or any_of")
    ((name, arguments),) = value.items()
    return _under(str(name), lambda: _build(name, arguments))


def _under(key: str | int, build: Callable[[], Schedule]) -> Schedule:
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
            args = [_under(index, lambda: as_schedule(part)) for index, part in enumerate(args)]  # noqa: B023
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
