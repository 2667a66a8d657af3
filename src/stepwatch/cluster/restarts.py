"""Ends a job that keeps being requeued without getting further."""

import contextlib
import json
from typing import Any

from stepwatch.api.run import Run
from stepwatch.cluster import slurm
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import GuardError
from stepwatch.utils.files import atomic_write

MOST_LAUNCHES_FROM_A_STEP = 3
_ENDINGS = ("hang", "preemption")


def check_progress(run: Run, job: str) -> None:
    """Call on all ranks as a launch starts. A second call in one launch changes nothing."""
    if not run.is_training or not run.ranks.on_rank_zero(lambda: _is_stuck(run, job)):
        return
    message = (
        f"Job {job} has started {MOST_LAUNCHES_FROM_A_STEP} times from step {run.clock.step} "
        "without saving a later checkpoint, so it stops and is not queued again."
    )
    if run.rank == 0:
        # Without a checkpoint, each launch begins a new run and moves the last one aside.
        earlier = [] if run.clock.step else sorted(run.folder.glob(f"{layout.EARLIER}/*"))[-1:]
        incidents = (each for folder in (run.folder, *earlier) for each in read_incidents(folder))
        ends = (each for each in incidents if each["kind"] in _ENDINGS)
        if last := max(ends, key=lambda each: each["time"], default=None):
            message += f" The last launch ended with this {last['kind']}: {last['message']}"
        message += " Fix the cause or save more often, and submit the job again."
        run.report("restarts", message, action="stop", evidence={"job": job})
    forget(run)
    run.ranks.barrier()  # Or the launcher may kill rank 0 before it writes the incident.
    raise GuardError(message)


def forget(run: Run) -> None:
    """A script that makes several runs opens the finished ones again after each restart."""
    if run.rank == 0:
        (run.folder / layout.RESTARTS).unlink(missing_ok=True)


def _is_stuck(run: Run, job: str) -> bool:
    path = run.folder / layout.RESTARTS
    noted: dict[str, Any] = {"job": job, "step": run.clock.step, "restart_counts": []}
    with contextlib.suppress(OSError, ValueError):
        earlier = json.loads(path.read_bytes())
        noted = earlier if (earlier["job"], earlier["step"]) == (job, run.clock.step) else noted
    noted["restart_counts"] = sorted({*noted["restart_counts"], slurm.restart_count()})
    with atomic_write(path) as staged:
        staged.write_text(json.dumps(noted))
    return len(noted["restart_counts"]) > MOST_LAUNCHES_FROM_A_STEP
