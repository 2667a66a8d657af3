"""Tells a run that is going from one that was killed, which run.json cannot."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from stepwatch.run_folder.lock import is_locked

_LEAST_PATIENCE_S = 600.0


def state_of(folder: Path, start: Mapping[str, Any], silent_s: float, slowest_s: float) -> str:
    """The start's own status if it has ended, and else `running`, `stalled` or `dead`."""
    if start.get("status") != "running":
        return str(start.get("status"))
    is_overdue = silent_s > max(_LEAST_PATIENCE_S, 10 * slowest_s)
    if is_locked(folder) or _has_process(start):
        return "stalled" if is_overdue else "running"
    # Another machine's lock may not show here, so only its silence tells.
    return "dead" if is_on_this_machine(start) or is_overdue else "running"


def is_on_this_machine(start: Mapping[str, Any]) -> bool:
    return start.get("hostname") == socket.gethostname()


def _has_process(start: Mapping[str, Any]) -> bool:
    """For a file system without locks. A process that began later only has the same id."""
    try:
        process = psutil.Process(start["pid"])
        is_the_same = process.create_time() <= start["time"] + 1
        return is_on_this_machine(start) and is_the_same and process.status() != "zombie"
    except (psutil.Error, KeyError, TypeError, ValueError):
        return False
