"""Phrases that the guards' incidents share."""

from collections.abc import Sequence

_SHOWN = 3


def some(names: Sequence[object]) -> str:
    more = len(names) - _SHOWN
    return ", ".join(map(str, names[:_SHOWN])) + (f" and {more} more" if more > 0 else "")


def on_ranks(ranks: Sequence[int], world_size: int) -> str:
    """With a leading space, or empty where there is only one rank."""
    if world_size == 1:
        return ""
    if len(ranks) == world_size:
        return " on every rank"
    return f" on rank{'s' * (len(ranks) > 1)} {some(ranks)}"


def marked_suspect(locations: Sequence[str]) -> str:
    names = [location.rpartition("/")[2] for location in locations]
    return f" A resume passes over the suspect checkpoints: {some(names)}." if names else ""
