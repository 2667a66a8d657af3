"""One run's verdict and headline figures, as a page or a table of runs shows them."""

import math
import statistics
from typing import NamedTuple

from stepwatch.api.metrics import EVAL_LOSS
from stepwatch.report.digest import Digest
from stepwatch.report.time_budget import Spent
from stepwatch.sinks.formatting import duration
from stepwatch.verdict.figures import Figure, labelled_figures, latest_values
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.history import number
from stepwatch.verdict.judge import Verdict, judge

_SMOOTHED_SHARE, _MOST_SMOOTHED = 0.1, 100


class Summary(NamedTuple):
    name: str
    glance: Glance
    verdict: Verdict
    figures: dict[str, Figure]
    """By label."""
    spent: Spent | None


def summary_of(name: str, run: Glance, digest: Digest | None = None) -> Summary:
    """Without a digest, it has only the figures that the latest rows give."""
    values = latest_values(run)
    spent = digest.budget.spent() if digest and not digest.unread_bytes else None
    if digest and EVAL_LOSS not in values and (score := digest.evaluation_loss()) is not None:
        values[EVAL_LOSS] = score
    figures = labelled_figures(values)
    if spent:
        figures["Wall time"] = Figure(duration(spent.total_s), spent.total_s)
        figures["Goodput"] = Figure(f"{spent.goodput:.1%}", spent.goodput)
    return Summary(name, run, judge(run), figures, spent)


def final_loss(run: Glance) -> float | None:
    """Return the median loss of the last tenth of the steps, and of 100 at most.

    Steps that were skipped or undone are left out, since the weights do not have them.
    """
    count = min(math.ceil(_SMOOTHED_SHARE * (run.step - run.first_step)), _MOST_SMOOTHED)
    losses = [
        loss
        for row in run.tail
        if (loss := number(row.get("train/loss"))) is not None and not row.get("guard/skipped")
        if not any(restored < row["step"] <= at for restored, at, _ in run.incidents.undone)
    ][: max(count, 1)]
    if not losses:
        return None
    finite = filter(math.isfinite, losses)
    return statistics.median(finite) if math.isfinite(losses[0]) else math.nan
