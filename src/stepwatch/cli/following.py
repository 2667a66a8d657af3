"""The output of `stepwatch status`, as text or JSON."""

import os
import time
from collections.abc import Iterator

from stepwatch.run_folder import strict_json
from stepwatch.verdict.glance import Glance, labelled_figures, latest_values
from stepwatch.verdict.judge import Verdict, judge
from stepwatch.verdict.text import answer_lines, check_lines, printable

POLL_S = 2.0


def updates(run_dir: str | os.PathLike[str], *, follow: bool, as_json: bool) -> Iterator[str]:
    """Yield the run's status. With `follow`, yield again on each change until the run ends."""
    printed: object = None
    step = -1
    while True:
        run = Glance(run_dir)
        verdict = judge(run)
        current = verdict.state, verdict.health, run.incidents.count, len(run.starts)
        if as_json and (current != printed or run.step != step):
            yield _as_json(run, verdict)
        elif current != printed:
            yield _as_text(run, verdict)
        elif run.step != step:
            yield f"Step {run.step:,}  {_figures(run)}"
        printed, step = current, run.step
        if not (follow and run.is_live):
            return
        time.sleep(POLL_S)


def _as_json(run: Glance, verdict: Verdict) -> str:
    return strict_json.dumps(
        {
            "name": run.name,
            "step": run.step,
            **verdict._asdict(),
            "incidents": run.incidents.count,
            "metrics": latest_values(run),
        }
    )


def _as_text(run: Glance, verdict: Verdict) -> str:
    lines = [f"{run.name}: {verdict.headline}", _figures(run), *answer_lines(verdict)]
    return printable([*lines, *check_lines(verdict.checked, verdict.not_checked)])


def _figures(run: Glance) -> str:
    figures = labelled_figures(latest_values(run))
    return "  ".join(f"{label} {value}" for label, value in figures.items())
