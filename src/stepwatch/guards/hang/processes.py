"""What the sentinel reads from Linux's /proc. Elsewhere it learns nothing."""

from pathlib import Path
from typing import NamedTuple

_LOADER_WORKER = b"pt_data_worker"  # The name that torch's `_worker_loop` gives its process.


class _Status(NamedTuple):
    name: bytes
    state: bytes
    parent: int


def is_suspended(pid: int) -> bool:
    """By Ctrl-Z or a debugger, neither of which reaches the sentinel."""
    status = _status(pid)
    return status is not None and status.state in (b"T", b"t")


def loader_workers(rank_pid: int) -> list[int]:
    """Return a rank's `DataLoader` workers. A fork server's are its grandchildren."""
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    found = {pid: status for pid in pids if (status := _status(pid))}
    parents = {rank_pid, *(pid for pid, each in found.items() if each.parent == rank_pid)}
    return [
        p for p, each in found.items() if each.name == _LOADER_WORKER and each.parent in parents
    ]


def _status(pid: int) -> _Status | None:
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except OSError:
        return None
    state, parent = tail.split()[:2]
    return _Status(head.partition(b"(")[2], state, int(parent))
