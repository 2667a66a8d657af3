"""Phrases that the guards' incidents share."""

from collections.abc import Sequence

from stepwatch.core.wording import some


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
