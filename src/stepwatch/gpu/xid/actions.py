"""Parses the `actions` argument of `Xid`."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stepwatch.gpu.xid.parsing import XidError
from stepwatch.utils.errors import ArgumentError, ConfigError, Problem, unknown
from stepwatch.utils.imports import import_object

WORDS = ("ignore", "warn", "save", "stop")
_RANGE = re.compile(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?")


class Actions(NamedTuple):
    words: tuple[str, ...] = ()
    commands: tuple[tuple[str, ...], ...] = ()
    functions: tuple[Callable[[XidError], object], ...] = ()


def by_code(actions: Mapping[Any, Any]) -> dict[int, Actions]:
    """Return the actions for each code. If two keys cover a code, the narrower key wins."""
    entries, problems = [], []
    for key, value in actions.items():
        try:
            entries.append((key, codes_of(key), _actions(value)))
        except ConfigError as error:
            problems.append(Problem((str(key),), str(error)))
    for (first, these, _), (second, those, _) in itertools.combinations(entries, 2):
        if these & those and not (these < those or those < these):
            overlap = f"it shares Xid {min(these & those)} with {str(first)!r}"
            problems.append(Problem((str(second),), f"{overlap}, and neither contains the other"))
    if problems:
        raise ArgumentError(problems)
    entries.sort(key=lambda entry: -len(entry[1]))
    return {code: chosen for _, codes, chosen in entries for code in codes}


def codes_of(key: object) -> set[int]:
    codes: set[int] = set()
    for part in str(key).split(","):
        found = _RANGE.fullmatch(part)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if first > last:
            raise ConfigError(f"{part.strip()!r} is neither a code nor a range such as 63-64")
        codes.update(range(first, last + 1))
    return codes


def _actions(value: Any) -> Actions:
    parts = value if isinstance(value, list | tuple) and not _is_command(value) else [value]
    words, commands, functions = [], [], []
    for part in parts:
        if isinstance(part, Mapping) and list(part) == ["command"]:
            part = part["command"]
            if not _is_command(part):
                raise ConfigError(
                    "give the command as a list of arguments; it runs without a shell"
                )
        if _is_command(part):
            commands.append(tuple(map(str, part)))
        elif part in WORDS:
            words.append(part)
        elif isinstance(part, str) and not re.fullmatch(r"[\w.]+:[\w.]+", part):
            raise ConfigError(f"{unknown('action', part, WORDS)} (a command is a list)")
        elif callable(function := import_object(part) if isinstance(part, str) else part):
            functions.append(function)
        else:
            raise ConfigError(f"expected {', '.join(WORDS)}, a command or a function; got {part!r}")
    return Actions(tuple(words), tuple(commands), tuple(functions))


def _is_command(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(
            isinstance(each, str | int | float) or hasattr(each, "__fspath__") for each in value
        )
        and value[0] not in WORDS
        and not re.fullmatch(r"[\w.]+:[\w.]+", str(value[0]))
    )
