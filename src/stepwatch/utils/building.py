"""Builds objects from the `name: arguments` entries of a configuration or a recipe."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepwatch.utils.configurable import Configurable, fields_of
from stepwatch.utils.errors import ArgumentError, ConfigError, KeyPath, Problem, describe
from stepwatch.utils.secrets import without_url_paths

_MAX_PROBLEMS_SHOWN = 20


class Entry(NamedTuple):
    path: KeyPath
    name: Any
    arguments: Any


def entries_of(
    section: Any, top: KeyPath, noun: str, problems: list[Problem], *ready: type
) -> Iterator[Entry]:
    """Yield the entries of a mapping from names to arguments, or of a list of such entries.

    In a list, a name may repeat. A list may also hold instances of the `ready` classes. The entry's
    `name` is then the instance itself.
    """
    if isinstance(section, Mapping):
        yield from (Entry((*top, str(name)), name, each) for name, each in section.items())
        return
    if not isinstance(section, list | tuple):
        problems.append(Problem(top, f"expected a mapping or a list of {noun}s, got {section!r}"))
        return
    for index, entry in enumerate(section):
        if isinstance(entry, (str, *ready)):
            yield Entry((*top, index), entry, None)
        elif isinstance(entry, Mapping) and len(entry) == 1:
            ((name, arguments),) = entry.items()
            yield Entry((*top, index, str(name)), name, arguments)
        else:
            fault = f"expected one {noun}'s name, with its arguments indented below it"
            problems.append(Problem((*top, index), f"{fault}; got {entry!r}"))


def build_each(
    entries: Iterable[Entry], build: Callable[[Any, Any], Any], problems: list[Problem]
) -> list[Any]:
    """Call `build(name, arguments)` for each entry, and append any errors to `problems`."""
    built = []
    for path, name, arguments in entries:
        try:
            built.append(build(name, arguments))
        except ArgumentError as error:
            problems += [problem.under(*path) for problem in error.problems]
        except ConfigError as error:
            problems.append(Problem(path, str(error)))
        except Exception as error:
            problems.append(Problem(path, describe(error)))
    return built


def as_arguments(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, Mapping | None):
        raise ConfigError(f"expected a mapping of arguments or nothing, got {arguments!r}")
    return {str(key): value for key, value in (arguments or {}).items()}


def construct(cls: type[Configurable], arguments: Any) -> Any:
    given = as_arguments(arguments)
    try:
        return cls(**given)
    except ArgumentError as error:
        # An empty value means the default, unless `None` is a value that the argument takes.
        empty = {key for key, value in given.items() if value is None and key in fields_of(cls)}
        refused = empty.intersection(problem.path[0] for problem in error.problems if problem.path)
        if not refused:
            raise
    return cls(**{key: value for key, value in given.items() if key not in refused})


def one_error(problems: Sequence[Problem], locate: Callable[[Problem], str]) -> ConfigError:
    lines = [without_url_paths(locate(each)) for each in problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    return ConfigError("\n".join(lines))
