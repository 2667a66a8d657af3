"""This process's memory, read cheaply enough for every step."""

import contextlib
import mmap
import os

import psutil

_STATM = "/proc/self/statm"


class ProcessMemory:
    def __init__(self) -> None:
        self._statm: int | None = None
        # psutil reopens this file for each reading, which would be a fifth of our overhead.
        with contextlib.suppress(OSError):
            self._statm = os.open(_STATM, os.O_RDONLY)

    def read(self) -> tuple[int, int]:
        """Return the resident bytes, and how many of them belong to files or are shared."""
        if self._statm is None:
            return psutil.Process().memory_info().rss, 0
        _, resident, shared, _ = os.pread(self._statm, 128, 0).split(None, 3)
        return int(resident) * mmap.PAGESIZE, int(shared) * mmap.PAGESIZE

    def close(self) -> None:
        statm, self._statm = self._statm, None
        if statm is not None:
            os.close(statm)
