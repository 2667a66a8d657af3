"""Host and device memory."""

import psutil

from stepwatch.core.callback import Callback
from stepwatch.core.run import Run
from stepwatch.core.when import When


class MemoryMonitor(Callback):
    """Logs resident memory and the device allocator's figures; of several ranks, the highest."""

    every: When = 1
    """The steps to measure."""

    def on_start(self, run: Run) -> None:
        self._process = psutil.Process()

    def on_step_end(self, run: Run) -> None:
        if run.due(self.every):
            figures = {"rss_bytes": self._process.memory_info().rss, **run.host.device.memory()}
            run.log({f"memory/{name}": value for name, value in figures.items()}, reduce="max")

    def on_close(self, run: Run) -> None:
        # It holds a lock, which would keep this callback from being pickled for a later run.
        vars(self).pop("_process", None)
