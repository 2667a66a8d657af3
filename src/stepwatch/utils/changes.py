"""Puts changed settings, given as `{setting: [old, new]}`, into words."""

from collections.abc import Mapping
from typing import Any

_LONGEST_SHOWN = 80


def listed_changes(changed: Mapping[str, Any]) -> str:
    return "; ".join(_described(name, *values) for name, values in changed.items())


def _described(name: str, old: Any, new: Any) -> str:
    if name.partition("/")[0] in ("data", "model"):  # Their values are only checksums.
        return f"the {name.replace('model/', '')} differs"
    if name == "trainable":
        return "other parameters are trainable"
    old, new = (" ".join(each) if name == "command" else str(each) for each in (old, new))
    is_long = max(len(old), len(new)) > _LONGEST_SHOWN
    return f"{name} differs" if is_long else f"{name} was {old} and is now {new}"
