"""Ranks the samples of a bad step, over all ranks, by how much each is to blame."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stepwatch.api.run import Run
from stepwatch.api.samples import Rows, Sample
from stepwatch.api.update import is_nonfinite
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import some

MOST_LISTED = 64
_MOST_TEXTS, _MOST_CHARACTERS = 3, 200
_OUTLYING_INPUT = 20.0
_STANDS_OUT = 1.5
"""Times the highest gradient that a row usually has."""
_REMEMBERED_STEPS = 100


class Suspect(NamedTuple):
    rank: int
    sample: Sample
    text: str | None = None

    @property
    def is_nonfinite(self) -> bool:
        return self.sample.nonfinite_input or is_nonfinite(self.sample.gradient)

    @property
    def has_outlying_input(self) -> bool:
        return self.sample.nonfinite_input or (self.sample.input_size or 0) >= _OUTLYING_INPUT

    @property
    def weight(self) -> tuple[bool, bool, float]:
        return self.sample.nonfinite_input, self.has_outlying_input, self.sample.gradient or 0.0


class Blame(NamedTuple):
    """The samples of a step, most suspect first.

    Attributes:
        culprits: How many of the first suspects stand out from the rest of the step.
        excess: The first one's gradient, over the highest that a row usually has.
        are_others_usual: Whether the median row's gradient is no higher than that.
        unmatched: Indices of the step's samples that could not be matched to rows.
        full_size: The rows of a step whose batches are all full, or 0 if that is unknown.
        keeps_order: Whether the collator is known to keep the samples' order.
        struck_before: For a suspect's index, the earlier bad steps that it was blamed for.
    """

    suspects: Sequence[Suspect] = ()
    rows: int = 0
    culprits: int = 0
    excess: float = 0.0
    are_others_usual: bool = False
    unmatched: Sequence[int] = ()
    struck_before: Mapping[int, Sequence[int]] = {}
    full_size: int = 0
    keeps_order: bool = True
    epoch: int = 0
    world_size: int = 1

    @property
    def indices(self) -> list[int]:
        keys = [each.sample.key for each in self.suspects if each.sample.key is not None]
        return list(dict.fromkeys([*keys, *self.unmatched]))[:MOST_LISTED]

    @property
    def has_bad_input(self) -> bool:
        return bool(self.culprits) and self.suspects[0].has_outlying_input

    def named(self) -> str:
        """Return a phrase such as "samples 3, 17", for the culprits or else for the whole step."""
        chosen = self.suspects[: self.culprits or None]
        keys = [each.sample.key for each in chosen if each.sample.key is not None]
        if keys or self.unmatched:
            listed, count = keys or self.indices, self.culprits or self.rows
            count = count if keys else len(self.unmatched)
            names = some([*listed, *[""] * (count - len(listed))], min(3, len(listed)))
            one_of = "one of " * bool(self.culprits and not keys and count > 1)
            bases = [each.sample.base_key for each in chosen[:3] if each.sample.key is not None]
            if bases and None not in bases:
                names += f" of the Subset ({some(bases)} of its data set)"
            return f"{one_of}sample{'s' * (count > 1)} {names}"
        if not chosen:
            return "that step's batch"
        first = chosen[0]
        rank = f" on rank {first.rank}" * (self.world_size > 1)
        if first.sample.place is None:
            row = f"row {first.sample.row} of micro-batch {first.sample.micro_batch}{rank}"
        else:
            row = f"the sample at place {first.sample.place} of epoch {self.epoch + 1}{rank}"
        others = (self.culprits or self.rows) - 1
        return row + f" and {others} more" * bool(others)

    def evidence(self) -> dict[str, Any]:
        shown = self.suspects[: max(8, min(self.culprits, MOST_LISTED))]
        samples = [
            {
                "index": each.sample.key,
                "rank": each.rank,
                "epoch": self.epoch,
                "base_index": each.sample.base_key,
                **{k: v for k, v in each.sample._asdict().items() if k not in ("key", "base_key")},
                "struck_before": self.struck_before.get(each.sample.key, []),  # type: ignore[arg-type]
            }
            for each in shown
        ]
        texts = [each.text for each in shown[:_MOST_TEXTS]]
        found = {"samples": samples, "culprits": self.culprits, "step_samples": self.rows}
        return {**found, "sample_text": texts} if any(texts) else found


def gather_blame(run: Run, *, shows_text: bool) -> Blame:
    """Collect the current step's rows. Call it on all ranks, in `on_before_update`."""
    if run.host.samples is None:
        return Blame()
    try:
        message = _own_rows(run, shows_text)
    except Exception as error:  # The other ranks are waiting, and a guard must not fail over this.
        run.warn_here(f"cannot name the samples of a bad step ({describe(error)[:200]})")
        message = None
    by_rank = run.ranks.gather(message)
    vitals = run.update.vitals
    losses = vitals.losses if vitals else ()
    nonfinite = [rank for rank, loss in enumerate(losses) if is_nonfinite(loss)]
    by_rank = {rank: each for rank, each in by_rank.items() if rank in nonfinite or not nonfinite}
    suspects = [
        Suspect(rank, Sample(*fields), text)
        for rank, each in by_rank.items()
        for *fields, text in each["suspects"]
    ]
    suspects.sort(key=lambda each: (*each.weight, losses[each.rank] or 0.0), reverse=True)
    rows = sum(each["rows"] for each in by_rank.values())
    peak = max((each["usual_peak"] or 0.0 for each in by_rank.values()), default=0.0)
    return Blame(
        suspects[:MOST_LISTED],
        rows,
        _count_culprits(suspects, rows, peak),
        (suspects[0].sample.gradient or 0.0) / peak if suspects and peak else 0.0,
        _median_gradient(suspects, rows) <= peak,
        [key for each in by_rank.values() for key in each["unmatched"]],
        full_size=sum(each["full_size"] or 0 for each in by_rank.values()),
        keeps_order=all(each["keeps_order"] for each in by_rank.values()),
        epoch=run.clock.epoch - (run.clock.batch_in_epoch == 0 < run.clock.epoch),
        world_size=run.world_size,
    )


def _own_rows(run: Run, shows_text: bool) -> dict[str, Any]:
    samples = run.host.samples
    assert samples is not None
    rows: Rows = samples.rows()
    vitals = run.update.vitals
    is_finite = not (vitals and (is_nonfinite(vitals.loss) or is_nonfinite(vitals.grad_norm)))
    cleared = _without_harmless_inputs(rows, is_finite)
    worst = sorted(cleared, key=lambda each: Suspect(0, each).weight, reverse=True)
    texts = [_excerpt(samples.text(each)) for each in worst[: _MOST_TEXTS * shows_text]]
    texts += [None] * MOST_LISTED
    return {
        "suspects": [[*each, text] for each, text in zip(worst[:MOST_LISTED], texts, strict=False)],
        "rows": len(worst),
        "unmatched": rows.unmatched[: 4 * MOST_LISTED],
        "usual_peak": rows.usual_peak,
        "full_size": rows.full_size,
        "keeps_order": rows.keeps_order,
    }


def _without_harmless_inputs(rows: Rows, is_finite: bool) -> list[Sample]:
    """A NaN may mark a missing label, and a large value may be scaled down before it is used."""
    top = max((each.gradient or 0.0 for each in rows.samples), default=0.0)
    stands_out = top >= _STANDS_OUT * (rows.usual_peak or math.inf) or top == math.inf
    cleared = []
    for each in rows.samples:
        is_outdone = stands_out and each.gradient is not None and each.gradient < top / 3
        is_large = (each.input_size or 0) >= _OUTLYING_INPUT
        cleared.append(
            each._replace(
                nonfinite_input=each.nonfinite_input and not (is_finite or is_outdone),
                input_size=None if is_outdone and is_large else each.input_size,
            )
        )
    return cleared


def _excerpt(text: str | None) -> str | None:
    return (
        text if text is None or len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    )


def _median_gradient(suspects: Sequence[Suspect], rows: int) -> float:
    """Of a large batch only the highest rows are known, and so this is an upper bound."""
    gradients = sorted((each.sample.gradient or 0.0 for each in suspects), reverse=True)
    return gradients[min(rows // 2, len(gradients) - 1)] if gradients else 0.0


def _count_culprits(suspects: Sequence[Suspect], rows: int, peak: float) -> int:
    """Rows stand out only if they are few. If most are bad, the model may be the cause."""
    if count := sum(each.sample.nonfinite_input for each in suspects):
        return count
    gradients = sorted((each.sample.gradient or 0.0 for each in suspects), reverse=True)
    top = gradients[0] if gradients else 0.0
    others = _median_gradient(suspects, rows)
    high = max(_STANDS_OUT * peak, top / 3, 2 * others) if math.isfinite(top) else math.inf
    counts = (
        sum(each.has_outlying_input for each in suspects),
        sum(each >= high for each in gradients) if high else 0,
    )
    return next((each for each in counts if 0 < each <= rows // 2 and each < MOST_LISTED), 0)


class Offenders:
    """Remembers which samples the latest bad steps were blamed on."""

    def __init__(self, incidents: Iterable[Mapping[str, Any]]) -> None:
        self._steps: deque[tuple[int, set[int]]] = deque(maxlen=_REMEMBERED_STEPS)
        for incident in incidents:
            evidence = incident["evidence"]
            if evidence.get("cause") == "data" and incident["kind"] != "rollback":
                indices = evidence["suspect_samples"][: evidence.get("culprits") or None]
                self._steps.append((incident["step"], set(indices)))

    def add(self, step: int, blame: Blame) -> None:
        self._steps.append((step, set(blame.indices[: blame.culprits or None])))

    def recognize(self, step: int, blame: Blame) -> Blame:
        """Note repeats. Where no row stands out, one that keeps turning up comes first."""
        struck = {
            key: steps
            for key in blame.indices[: blame.culprits or None]
            if (steps := sorted({at for at, keys in self._steps if key in keys and at < step}))
        }
        if not blame.culprits:
            order = sorted(blame.suspects, key=lambda e: -len(struck.get(e.sample.key, ())))  # type: ignore[arg-type]
            unmatched = sorted(blame.unmatched, key=lambda key: -len(struck.get(key, ())))
            blame = blame._replace(suspects=order, unmatched=unmatched)
        return blame._replace(struck_before=struck)
