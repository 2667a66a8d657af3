"""Requeues a Slurm job. The watchdog's sentinel uses this too, so it needs no other package."""

import os
import re
import subprocess
from typing import Literal, TypeAlias

from stepwatch.utils.errors import StepwatchError

Fate: TypeAlias = Literal["requeue", "queued", "cancelled"]
"""The job needs a requeue to go on, or Slurm has queued it again, or someone has cancelled it."""

TIMEOUT_S = 20.0
_FIELDS = re.compile(r"\s(JobState|Reason|Restarts|PreemptTime)=(\S*)")


class SlurmError(StepwatchError):
    """`scontrol` has failed."""


def job_id() -> str | None:
    """One task of each array has the array's own `SLURM_JOB_ID`, which names all of its tasks."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{each}_ID") for each in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def fate(job: str) -> Fate:
    """Slurm sends the same SIGTERM for a cancellation, a time limit and a preemption."""
    fields = dict(_FIELDS.findall(_scontrol("show", "job", job)))
    state = fields.get("JobState")
    if state in ("RUNNING", "SUSPENDED"):
        return "requeue"
    if int(fields.get("Restarts", 0)) > restart_count():
        return "queued"
    # While our processes are alive, the state is COMPLETING whatever has ended the job.
    is_preempted = fields.get("PreemptTime", "None") != "None"
    return "requeue" if is_preempted or fields.get("Reason") == "TimeLimit" else "cancelled"


def requeue(job: str) -> None:
    """Do nothing to a job that is cancelled, which `scontrol requeue` would bring back."""
    if fate(job) == "requeue":
        _scontrol("requeue", job)


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"`{' '.join(command)}` failed ({error})") from None
    if done.returncode:
        raise SlurmError(f"`{' '.join(command)}` failed ({done.stderr.strip()})")
    return done.stdout
