"""The text of `stepwatch list`."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

from stepwatch.api.schedules import SCHEDULES, Schedule
from stepwatch.config.registry import CALLBACKS, SINKS, defaults
from stepwatch.utils.configurable import default_of, fields_of
from stepwatch.utils.errors import ConfigError


def listing() -> Iterator[str]:
    default_classes = {type(each) for each in defaults()}
    for registry in (CALLBACKS, SINKS):
        yield f"{registry.section}:"
        for name in registry.names():
            try:
                cls = registry.find(name)
            except ConfigError as error:
                yield f"  {name}  ({error})"
                continue
            yield f"  {name}  ({cls.__name__}{', on by default' * (cls in default_classes)})"
            yield f"    {_summary(cls)}"
            yield from _arguments(cls)
            yield ""
    yield "schedules:"
    for name, schedule in SCHEDULES.items():
        arguments = ", ".join(inspect.signature(schedule).parameters)
        yield f"  {name}({arguments})  {_summary(schedule)}"


def _spec(value: Any) -> Any:
    return value.spec() if isinstance(value, Schedule) else str(value)


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]


def _arguments(cls: type) -> Iterator[str]:
    settings = {}
    for name, field in fields_of(cls).items():
        default = default_of(field)
        shown = "(required)" if field.is_required() else json.dumps(default, default=_spec)
        settings[f"{name}: {shown}"] = " ".join((field.description or "").split())
    width = max(map(len, settings), default=0)
    for setting, description in settings.items():
        yield f"      {setting:<{width}}  {description}".rstrip()
