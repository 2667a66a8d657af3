"""Which of a run's checkpoints may go."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Held(NamedTuple):
    name: str
    step: int
    healthy: bool
    loss: float | None
    """Its score, signed so that lower is better."""
    is_unranked: bool = False
    """Its evaluation was cut short, so it may be the best."""
    is_uploading: bool = False
    is_uploaded: bool = False
    is_suspect: bool = False


def best(held: Sequence[Held], count: int) -> list[Held]:
    scored = [
        each for each in held if each.healthy and each.loss is not None and math.isfinite(each.loss)
    ]
    return sorted(scored, key=lambda each: (each.loss, each.step))[:count]


def expendable(
    held: Sequence[Held],
    keep: int,
    keep_best: int,
    pinned: Collection[int],
    doubted_since: int | None = None,
) -> list[str]:
    """`held` is newest first. `pinned` are steps that the trainer still needs."""
    if keep < 0:
        return []
    kept = [
        *best(held, keep_best),
        *(each for each in held if each.step in pinned or each.is_uploading or each.is_unranked),
    ]
    if keep:
        kept += [*held[:keep], *[each for each in held if each.healthy][:1]]
        if doubted_since is not None:
            # A step's loss judges the weights of the step before it.
            kept += [each for each in held if each.healthy and each.step < doubted_since - 1][:1]
    else:
        kept += [each for each in held if not each.is_uploaded]
    return [each.name for each in held if each not in kept]
