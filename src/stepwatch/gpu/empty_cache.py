"""`EmptyCache`: gives the allocator's unused memory back to the device."""

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.tool import Periodic, Turns, say_idle


class EmptyCache(Periodic):
    """Releases the CUDA allocator's cached memory. That waits for the device."""

    needs = ("torch",)

    schedule: When | None = None
    """When to do it. With null, never."""

    def on_start(self, run: Run) -> None:
        self._turns = None
        if reason := driver.why_no_cuda():
            say_idle(self, run, reason)
        elif self.schedule is None:
            say_idle(self, run, "it has no schedule")
        else:
            self._turns = Turns(self.schedule)

    def _act(self, run: Run, turn: str) -> None:
        driver.empty_cache()
