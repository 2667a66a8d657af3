"""Ends a launch in the middle of a run, and reads what its resume recorded."""

import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.faults import incidents


class CrashError(Exception):
    pass


class CrashAfter(sw.Callback):
    """Raises once this many steps are done. With `None`, it does nothing."""

    critical = True

    step: int | None

    def on_step_start(self, run):
        if self.step is not None and run.clock.step >= self.step:
            raise CrashError


def crash(train, *args, **kwargs):
    with pytest.raises(CrashError):
        train(*args, **kwargs)


def saving(every, crashes_after=None, **options):
    return [sw.CheckpointSaver(save_interval=every, **options), CrashAfter(crashes_after)]


def last_resume(run_dir):
    return toy.manifest(run_dir)["starts"][-1]["resume"]


def resume_incidents(run_dir):
    return incidents(run_dir, "resume")
