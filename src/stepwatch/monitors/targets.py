"""Selects parameters or modules by regular expressions."""

import difflib
import re
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

from stepwatch.utils.errors import ConfigError

ALL = "*"


def _validate_patterns(value: Any) -> Any:
    patterns = [value] if isinstance(value, str) else value
    for pattern in patterns if isinstance(patterns, list | tuple) else ():
        try:
            if isinstance(pattern, str) and pattern != ALL:
                re.compile(pattern)
        except re.error as error:
            raise ConfigError(f"{pattern!r} is not a regular expression ({error})") from None
    return patterns


Patterns = Annotated[
    list[str],
    pydantic.Field(min_length=1),
    pydantic.BeforeValidator(_validate_patterns, json_schema_input_type=str | list[str]),
]


def select_names(
    kind: str, names: Sequence[str], patterns: Sequence[str], invert: bool
) -> frozenset[str]:
    """Return the names that a pattern matches or, with `invert`, all the other names."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if pattern == ALL or re.search(pattern, name)]
        if not found:
            near = difflib.get_close_matches(pattern, names, n=5, cutoff=0) or ["there is none"]
            raise ConfigError(
                f"the target {pattern!r} matches no {kind}. Nearest: {', '.join(near)}"
            )
        matched.update(found)
    chosen = frozenset(name for name in names if (name in matched) != invert)
    if not chosen:
        raise ConfigError(f"the target matches every {kind}, so invert leaves nothing to measure")
    return chosen
