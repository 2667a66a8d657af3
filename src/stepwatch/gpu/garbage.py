"""`GarbageCollector`: all ranks pause for Python's collector at the same time."""

import functools
import gc
import os
from typing import Literal

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu.tool import Periodic, Turns

_holders: set[int] = set()


class GarbageCollector(Periodic):
    """Collects on the same step on all ranks, instead of holding all up at a different one each."""

    every: When = 1000
    """When to collect. Automatic collection is off while it trains."""
    generation: Literal[0, 1, 2] = 2
    """The oldest to collect. Below 2 it is quicker, but cycles that have aged are never freed."""

    def on_start(self, run: Run) -> None:
        self._turns = Turns(self.every)

    def on_stage_start(self, run: Run) -> None:
        super().on_stage_start(run)
        self._release()

    def on_step_start(self, run: Run) -> None:
        if gc.isenabled():
            _spare_forked_children()
            _holders.add(id(self))
            gc.disable()

    def on_close(self, run: Run) -> None:
        self._release()

    def _act(self, run: Run, turn: str) -> None:
        gc.collect(self.generation)

    def _release(self) -> None:
        if id(self) in _holders:
            _holders.remove(id(self))
            gc.enable()


@functools.cache
def _spare_forked_children() -> None:
    """Nobody would collect in a loader's worker. A fork hook cannot be removed, so it idles."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: gc.enable() if _holders else None)
