"""Builds callbacks and sinks from a configuration, and a configuration from them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from stepwatch.api.callback import Callback
from stepwatch.api.sink import Sink
from stepwatch.config.foreign import foreign_entries, keys_to_read, with_file_keys
from stepwatch.config.registry import CALLBACKS, SINKS, Registry, defaults
from stepwatch.guards.nonfinite import NonFiniteGuard
from stepwatch.guards.rollback import Rollback
from stepwatch.guards.spike import SpikeGuard
from stepwatch.utils.building import Entry, build_each, construct, entries_of, one_error
from stepwatch.utils.configurable import arguments_of
from stepwatch.utils.errors import Problem, unknown

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_KEYS = ("callbacks", "sinks", "defaults")


class Config(NamedTuple):
    callbacks: list[Callback]
    sinks: list[Sink] | None
    """`None` if the configuration names no sinks, so that the default sinks apply."""
    defaults: bool


def load_config(source: ConfigSource | None) -> Config:
    """Build all callbacks and sinks, or raise one `ConfigError` that lists every problem."""
    document = None
    if isinstance(source, str | os.PathLike):
        from stepwatch.utils.yaml import read_document

        document = read_document(Path(source).expanduser(), keep=keys_to_read)
    problems: list[Problem] = []
    content = document.content if document else source
    entries = None
    if isinstance(content, Mapping):
        keys, folder = (document.keys, document.path.parent) if document else (content, Path())
        entries = foreign_entries(content, keys, folder, problems)
    if entries is None:
        config = _build(content, problems)
    else:
        config = Config(_build_entries(CALLBACKS, entries, problems), None, True)
        problems = list(map(with_file_keys, problems))
    if problems:
        raise one_error(problems, document.locate if document else "config: {}".format)
    return config


def describe_config(callbacks: Sequence[Callback], sinks: Sequence[Sink]) -> dict[str, Any]:
    """Return a configuration from which `load_config` builds these callbacks and sinks again."""
    config: dict[str, Any] = {
        registry.section: [{registry.name_of(type(each)): arguments_of(each)} for each in built]
        for registry, built in ((CALLBACKS, callbacks), (SINKS, sinks))
    }
    if defaults_beside(callbacks, wanted=True):
        config["defaults"] = False
    return config


def defaults_beside(chosen: Sequence[Callback], *, wanted: bool) -> list[Callback]:
    """Return the default callbacks that are not replaced by a chosen one of the same class."""
    offered = defaults()
    if not wanted:
        # Without the guards, nothing would ever ask for a rollback.
        rolls_back = any(isinstance(each, Rollback) for each in chosen)
        offered = [e for e in offered if rolls_back and isinstance(e, NonFiniteGuard | SpikeGuard)]
    return [each for each in offered if not any(isinstance(c, type(each)) for c in chosen)]


def _build(content: Any, problems: list[Problem]) -> Config:
    if content is None:
        content = {}
    if not isinstance(content, Mapping):
        got = type(content).__name__
        problems.append(
            Problem((), f"expected a mapping with 'callbacks:' and 'sinks:', got {got}")
        )
        content = {}
    for key in content:
        if key not in _KEYS:
            home = next((each for each in (CALLBACKS, SINKS) if key in each.built_in), None)
            fault = f"belongs under '{home.section}:'" if home else unknown("key", key, _KEYS)
            problems.append(Problem((str(key),), fault))
    keeps_defaults = content.get("defaults")
    if not isinstance(keeps_defaults, bool | None):
        problems.append(Problem(("defaults",), f"should be true or false, got {keeps_defaults!r}"))

    callbacks = _build_section(CALLBACKS, content.get("callbacks"), problems)
    sinks = _build_section(SINKS, content.get("sinks"), problems)
    return Config(callbacks or [], sinks, keeps_defaults is not False)


def _build_section(registry: Registry, section: Any, problems: list[Problem]) -> list[Any] | None:
    if section is None:
        return None
    entries = entries_of(section, (registry.section,), registry.noun, problems)
    return _build_entries(registry, entries, problems)


def _build_entries(
    registry: Registry, entries: Iterable[Entry], problems: list[Problem]
) -> list[Any]:
    return build_each(entries, lambda name, given: construct(registry.find(name), given), problems)
