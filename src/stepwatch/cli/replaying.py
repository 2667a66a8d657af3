"""The output of `stepwatch replay`, as text or JSON."""

import itertools
import json
import statistics

from stepwatch.replay.curves import Curve
from stepwatch.replay.review import Review
from stepwatch.utils.messages import counted
from stepwatch.verdict.text import check_lines, printable


def as_json(curve: Curve, review: Review) -> str:
    return json.dumps(
        {
            "alarms": [{"step": each.step, "kind": each.kind} for each in review.alarms],
            "findings": [{"step": each.step, "check": each.check} for each in review.findings],
            "health": review.health,
            "open": review.open,
            "checked": review.checked,
            "not_checked": review.not_checked,
            "notes": _notes(curve),
        }
    )


def as_text(curve: Curve, review: Review) -> str:
    columns, steps = curve.columns, _steps(curve)
    read = " and ".join(filter(None, (columns.loss, columns.grad_norm)))
    also = " and ".join(filter(None, (columns.rate, columns.eval_loss)))
    events = [
        *review.alarms,
        *(
            (step, check, message + " It has ended." * (check not in review.open))
            for step, check, message in review.findings
        ),
    ]
    alarms = counted(len(review.alarms), "alarm") if review.alarms else "No alarms"
    findings = counted(len(review.findings), "finding") if review.findings else "no findings"
    return printable(
        [
            f"Read {read} at {len(steps):,} steps, from {steps[0]} to {steps[-1]}."
            + f" Also read {also}." * bool(also),
            *_notes(curve),
            *(f"step {step:<8} {kind:<10}  {text}" for step, kind, text in sorted(events)),
            f"{alarms}, and {findings}. Verdict: {review.health}.",
            *check_lines(review.checked, review.not_checked),
        ]
    )


def _steps(curve: Curve) -> list[int]:
    return [each.step for each in curve.points if each.loss is not None]


def _notes(curve: Curve) -> list[str]:
    gaps = [after - before for before, after in itertools.pairwise(_steps(curve))]
    gap = statistics.median_low(gaps) if gaps else 1
    thinned = f"The log has one loss in {gap:,} steps, so it can hide single spikes and NaNs."
    return [*curve.notes, *[thinned] * (gap > 1)]
