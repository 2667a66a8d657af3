"""`EmptyCache`: gives the allocator's unused memory back to the device."""

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.tool import Periodic, Turns, warn_idle


class EmptyCache(Periodic):
    """Releases the CUDA allocator's cached memory on a schedule. Each release syncs the device."""

    needs = ("torch",)

    schedule: When | None = None
    """The steps after which to empty the cache: a number of steps, a time string or a schedule.
    Without a schedule, the callback does nothing."""

    def on_start(self, run: Run) -> None:
        self._turns = None
        if reason := driver.why_no_cuda():
            warn_idle(self, run, reason)
        elif self.schedule is None:
            warn_idle(self, run, "it has no schedule")
        else:
            self._turns = Turns(self.schedule)

    def _act(self, run: Run, turn: str) -> None:
        driver.empty_cache()
