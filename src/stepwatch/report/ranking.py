"""Which evaluation scores a table of runs shows, and which run is the best."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepwatch.api.metrics import eval_loss_key
from stepwatch.report.summary import Summary
from stepwatch.utils.messages import counted
from stepwatch.verdict.glance import Glance

FINAL_LOSS, EVALUATION_LOSS = "Final loss", "Evaluation loss"
_MOST_SCORES = 4
_NO_SCORE = re.compile(r"(runtime|_per_second|_time|epoch|num_tokens)$|^eval/again/")
_SET_LOSS = re.compile(r"[_/]loss(/|$)")
"""The loss on one of several sets, such as `eval/wiki_loss` or `eval/val_loss/dataloader_idx_0`."""


class Goal(NamedTuple):
    """A column of results, and which way is better."""

    title: str
    mode: str = "min"


def shown_scores(runs: Sequence[Summary]) -> list[str]:
    """Return the keys that the runs select by, a set's loss, and those that most runs have."""
    counts = Counter(key for run in runs for key in run.glance.scores() if _is_score(key))
    named = {goal.title for run in runs for goal in _goals(run.glance)}
    first_loss = next(filter(_SET_LOSS.search, counts), None)
    return sorted(
        counts, key=lambda key: (key not in named, key != first_loss, -counts[key], key.count("/"))
    )[:_MOST_SCORES]


def best_run(
    runs: Sequence[Summary], results: Sequence[Mapping[str, float]], scores: Sequence[str]
) -> tuple[int | None, str]:
    """Return its index and the reason. `results` has each run's values by column."""
    if len(runs) < 2:
        return None, ""
    fit = [i for i, run in enumerate(runs) if run.verdict.health != "failed" and run.glance.tail]
    named = {goal for index in fit for goal in _goals(runs[index].glance)}
    goals = list(named) if len(named) == 1 else []
    if not all(run.glance.is_supervised for run in runs):
        goals = [each for each in goals if each.title != EVALUATION_LOSS]
        otherwise = "in some of them, the loss is no measure"
    else:
        # The training loss would favor a run that overfits, so any evaluation comes before it.
        of_sets = [Goal(key) for key in scores if _SET_LOSS.search(key)]
        goals += [Goal(EVALUATION_LOSS), *of_sets, Goal(FINAL_LOSS)]
        otherwise = "all have failed, or they have no loss"
    for title, mode in goals:
        values = {i: value for i in fit if math.isfinite(value := results[i].get(title, math.nan))}
        if not values:
            continue
        name = title if title.startswith("eval/") else title.lower()
        why = f"The best run has the {'lowest' if mode == 'min' else 'highest'} {name}"
        why += " of those that have not failed." if len(fit) < len(runs) else "."
        if without := len(fit) - len(values):
            why += f" That leaves out {counted(without, 'run')} without one."
        if len({runs[index].glance.step for index in values}) > 1:
            why += " The runs are at different steps."
        return (min if mode == "min" else max)(values, key=values.__getitem__), why
    return None, f"No run is marked as best: {otherwise}."


def _is_score(key: str) -> bool:
    return not (eval_loss_key([key]) or _NO_SCORE.search(key))


def _goals(run: Glance) -> list[Goal]:
    """The evaluation scores by which a run keeps its best checkpoint, or stops early."""
    callbacks = map(run.callback_arguments, ("checkpoint_saver", "early_stopper"))
    named = [(each.get("monitor"), each.get("mode")) for found in callbacks for each in found]
    if metric := run.settings.get("args/metric_for_best_model"):
        mode = "max" if run.settings.get("args/greater_is_better") else "min"
        named.append((f"eval/{str(metric).removeprefix('eval_')}", mode))
    return [
        Goal(EVALUATION_LOSS if eval_loss_key([key]) else key, str(mode))
        for key, mode in named
        if isinstance(key, str) and key.startswith("eval/")
    ]
