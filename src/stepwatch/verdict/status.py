"""A run's status, as text, as JSON and for Python."""

import html
import json
import os
from typing import Any

from stepwatch.run_folder import strict_json
from stepwatch.verdict.figures import labelled_figures, latest_values
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import Verdict, judge
from stepwatch.verdict.text import answer_lines, check_lines, printable


class _Status(dict[str, Any]):
    text = ""

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self.text)}</pre>'


def read_status(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `stepwatch status --json` prints. A notebook shows it as the command's text.

    Args:
        run_dir: The run folder. The run may still be going.
    """
    run = Glance(run_dir)
    verdict = judge(run)
    status = _Status(json.loads(as_json(run, verdict)))
    status.text = as_text(run, verdict, run.name)
    return status


def as_json(run: Glance, verdict: Verdict) -> str:
    return strict_json.dumps(
        {
            "name": run.name,
            "folder": str(run.folder),
            "step": run.step,
            **verdict._asdict(),
            "incidents": run.incidents.count,
            "metrics": latest_values(run),
        }
    )


def as_text(run: Glance, verdict: Verdict, name: str) -> str:
    lines = [f"{name}: {verdict.headline}", figures(run), *answer_lines(verdict)]
    return printable([*lines, *check_lines(verdict.checked, verdict.not_checked)])


def figures(run: Glance) -> str:
    labelled = labelled_figures(latest_values(run))
    return "  ".join(f"{label} {each.text}" for label, each in labelled.items())
