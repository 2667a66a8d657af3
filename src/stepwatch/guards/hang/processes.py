"""A rank and its workers, as the sentinel sees them in Linux's /proc. Elsewhere it sees nothing."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple

_LOADER_WORKER = b"pt_data_worker"  # The name that torch's `_worker_loop` gives its process.


class _Status(NamedTuple):
    name: bytes
    state: bytes
    parent: int
    began: bytes


def is_suspended(pid: int) -> bool:
    """By Ctrl-Z or a debugger, neither of which reaches the sentinel."""
    status = _status(pid)
    return status is not None and status.state in (b"T", b"t")


class LoaderWorkers:
    """A rank's `DataLoader` workers.

    A stuck one never notices that the rank has died, and if forked, it keeps the rank's GPU memory.
    """

    def __init__(self, rank_pid: int) -> None:
        self._rank_pid = rank_pid
        self._began: dict[int, bytes] = {}

    def update(self) -> None:
        """Look for them while the rank is their parent, or their fork server's."""
        pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        found = {pid: status for pid in pids if (status := _status(pid))}
        parents = {self._rank_pid, *(p for p, e in found.items() if e.parent == self._rank_pid)}
        self._began = {
            pid: each.began
            for pid, each in found.items()
            if each.name == _LOADER_WORKER
            and (each.parent in parents or self._began.get(pid) == each.began)
        }

    def kill(self) -> None:
        for pid, began in self._began.items():
            if (status := _status(pid)) and status.began == began:  # Else its ID was reused.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _status(pid: int) -> _Status | None:
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except OSError:
        return None
    fields = tail.split()  # From field 3 of proc_pid_stat(5) on.
    return _Status(head.partition(b"(")[2], fields[0], int(fields[1]), fields[19])
