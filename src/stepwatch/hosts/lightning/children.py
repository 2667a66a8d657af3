"""Reconnects Lightning to the ranks that it launched before `Nsys` restarted the program."""

import contextlib
import importlib
import os
from typing import Any

from stepwatch.gpu.nsys.restart import CHILD_RANKS
from stepwatch.hosts.lightning import internals


class _Child:
    """The part of `subprocess.Popen` that Lightning's launcher uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def adopt_children(trainer: Any) -> None:
    """Give the launcher its processes back, so that it forwards SIGTERM and notices their death."""
    launcher = trainer.strategy.launcher
    if getattr(launcher, "procs", None) == [] and (pids := os.environ.pop(CHILD_RANKS, "")):
        launcher.procs = [_Child(int(pid)) for pid in pids.split()]
        module = importlib.import_module(type(launcher).__module__)
        getattr(module, internals.WATCH_CHILDREN)(launcher.procs)
