"""CPU and device memory."""

import contextlib
import mmap
import os

import psutil

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.api.schedules import When


class MemoryMonitor(Callback):
    """Logs the process's resident memory and the device allocator's statistics.

    The keys start with `memory/`. With several ranks, each value is the maximum over the ranks.
    """

    every: When = 1
    """The steps to measure: a number of steps, a time string or a schedule."""

    _statm: int | None = None

    def on_start(self, run: Run) -> None:
        # psutil reopens this file for each reading, which would be a fifth of our overhead.
        with contextlib.suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def on_step_end(self, run: Run) -> None:
        if run.due(self.every):
            figures = {f"memory/{name}": each for name, each in run.host.device.memory().items()}
            run.log({"memory/rss_bytes": self._resident_bytes(), **figures}, reduce="max")

    def on_close(self, run: Run) -> None:
        statm, self._statm = self._statm, None
        if statm is not None:
            os.close(statm)

    def _resident_bytes(self) -> int:
        if self._statm is None:
            return psutil.Process().memory_info().rss
        return int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE
