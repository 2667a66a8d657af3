"""The output of `stepwatch status`, as text or JSON."""

import os
import time
from collections.abc import Iterator

from stepwatch.verdict import status
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge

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
            yield status.as_json(run, verdict)
        elif current != printed:
            yield status.as_text(run, verdict)
        elif run.step != step:
            yield f"Step {run.step:,}  {status.figures(run)}"
        printed, step = current, run.step
        if not (follow and run.is_live):
            return
        time.sleep(POLL_S)
