"""Decides which of a run's checkpoints to delete."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """What retention needs to know about one checkpoint."""

    name: str
    step: int
    healthy: bool
    loss: float | None
    """The value of `monitor`, negated if necessary so that lower is better."""
    is_unranked: bool = False
    """A preemption interrupted its evaluation, so it has no score and may be the best."""
    is_uploading: bool = False
    is_uploaded: bool = False
    is_suspect: bool = False


def best(saved: Sequence[Candidate], count: int) -> list[Candidate]:
    scored = [c for c in saved if c.healthy and c.loss is not None and math.isfinite(c.loss)]
    return sorted(scored, key=lambda each: (each.loss, each.step))[:count]


def to_delete(
    saved: Sequence[Candidate],
    keep: int,
    keep_best: int,
    pinned: Collection[int],
    doubted_since: int | None = None,
) -> list[str]:
    """Return the names to delete. `saved` is newest first. The trainer needs `pinned` steps."""
    if keep < 0:
        return []
    kept = [
        *best(saved, keep_best),
        *(each for each in saved if each.step in pinned or each.is_uploading or each.is_unranked),
    ]
    if keep:
        kept += [*saved[:keep], *[each for each in saved if each.healthy][:1]]
        if doubted_since is not None:
            # A step's loss comes from the previous step's weights, so those are in doubt too.
            kept += [each for each in saved if each.healthy and each.step < doubted_since - 1][:1]
    else:
        kept += [each for each in saved if not each.is_uploaded]
    return [each.name for each in saved if each not in kept]
