"""Decides which of a run's checkpoints to delete.

Whatever fails and whenever the job is killed, a folder keeps these invariants, which
`tests/checkpoint/test_invariants.py` holds it to:

1. Every checkpoint in it is complete.
2. Once it has had a sound checkpoint, it always has one that a resume accepts.
3. The checkpoint with the best score so far stays, and its score is not forgotten.
4. Beyond those, it holds no more checkpoints than the user asked for.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stepwatch.api.health import TRUST_AFTER_STEPS


class Candidate(NamedTuple):
    """What retention needs to know about one checkpoint."""

    name: str
    step: int
    is_finite: bool
    loss: float | None
    """The value of `monitor`, negated if necessary so that lower is better."""
    is_unranked: bool = False
    """A preemption interrupted its evaluation, so it has no score and may be the best."""
    is_uploading: bool = False
    is_uploaded: bool = False
    is_suspect: bool = False

    @property
    def is_usable(self) -> bool:
        return self.is_finite and not self.is_suspect


class Needs(NamedTuple):
    """What the running job needs of its older checkpoints."""

    pinned: Collection[int] = ()
    """The steps that the trainer needs."""
    doubted_since: int | None = None
    may_roll_back: bool = False


def as_loss(score: float, mode: str) -> float:
    return score if mode == "min" else -score


def best(saved: Sequence[Candidate], count: int) -> list[Candidate]:
    """Return the best usable ones, and any suspect one that scored as well: a score is a fact."""
    scored = [c for c in saved if c.is_finite and c.loss is not None and math.isfinite(c.loss)]
    scored.sort(key=lambda each: (each.loss, each.step))
    usable = [each for each in scored if each.is_usable][:count]
    return usable + [each for each in scored[:count] if each.is_suspect]


def to_delete(saved: Sequence[Candidate], keep: int, keep_best: int, needs: Needs) -> list[str]:
    """Return the names to delete. `saved` is newest first."""
    if keep < 0:
        return []
    kept = [
        *best(saved, keep_best),
        *(c for c in saved if c.step in needs.pinned or c.is_uploading or c.is_unranked),
    ]
    if keep:
        kept += [*saved[:keep], *_fallbacks([each for each in saved if each.is_usable], needs)]
    else:
        kept += [each for each in saved if not each.is_uploaded]
    return [each.name for each in saved if each not in kept]


def to_distrust(saved: Sequence[Candidate], since_step: int, needs: Needs) -> list[str]:
    """Return the names to mark as suspect. The last one from before the trouble is spared.

    `since_step` has a margin for trouble that began unseen, which is not worth the whole run.
    """
    usable = [each for each in saved if each.is_usable]
    spared = []
    if all(each.step >= since_step for each in usable):
        spared = _before_doubt(usable, needs)[-1:]
    return [each.name for each in saved if each.step >= since_step and each not in spared]


def _fallbacks(usable: Sequence[Candidate], needs: Needs) -> list[Candidate]:
    kept = [*usable[:1], *_before_doubt(usable, needs)[:1]]
    if needs.may_roll_back and usable:
        # A divergence is seen late, so keep one that enough healthy steps have followed, and the
        # one that will be the next to qualify.
        limit = (needs.doubted_since or usable[0].step + 1) - TRUST_AFTER_STEPS
        kept += [each for each in usable if each.step < limit][:1]
        kept += [each for each in usable if each.step >= limit][-1:]
    return kept


def _before_doubt(usable: Sequence[Candidate], needs: Needs) -> list[Candidate]:
    # A step's loss comes from the previous step's weights, so those are in doubt too.
    since = needs.doubted_since
    return [] if since is None else [each for each in usable if each.step < since - 1]
