"""Keeps torchrun from restarting ranks that have left on purpose."""

import contextlib
import os

import psutil

_RUN_ID = "TORCHELASTIC_RUN_ID"


def is_launcher() -> bool:
    return _RUN_ID in os.environ


def would_restart() -> bool:
    """torchrun takes every exit code but 0 for a failure."""
    done, most = (os.environ.get(f"TORCHELASTIC_{e}", 0) for e in ("RESTART_COUNT", "MAX_RESTARTS"))
    return is_launcher() and int(done) < int(most)


def end_agent() -> None:
    """On SIGTERM, this node's torchrun passes the signal on, waits for the ranks, and exits."""
    with contextlib.suppress(psutil.Error):
        # A shell or a profiler may stand between the two.
        if agent := next(
            (e for e in psutil.Process().parents() if _RUN_ID not in e.environ()), None
        ):
            agent.terminate()
