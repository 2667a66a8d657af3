"""CPU and device memory."""

from stepwatch.api.callback import Callback, ResultsNeeded
from stepwatch.api.run import Run
from stepwatch.api.schedules import When, follows
from stepwatch.utils.process_memory import ProcessMemory


class MemoryMonitor(Callback):
    """Logs the process's resident memory and the device allocator's statistics.

    The keys start with `memory/`. With several ranks, each value is the maximum over the ranks.
    """

    every: When = 1
    """The steps to measure: a number of steps, a time string or a schedule."""

    _memory: ProcessMemory | None = None

    def on_start(self, run: Run) -> None:
        self._memory = ProcessMemory()

    def on_step_end(self, run: Run) -> None:
        if self._memory and run.due(self.every):
            figures = {f"memory/{name}": each for name, each in run.host.device.memory().items()}
            run.log({"memory/rss_bytes": self._memory.read()[0], **figures}, reduce="max")

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "never" if follows(self.every, "ba") else "now"

    def on_close(self, run: Run) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.close()
