"""`GarbageCollector`: all ranks pause for Python's collector at the same time."""

import functools
import gc
import os
from typing import Literal

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu.tool import Periodic, Turns

_disabled_by: set[int] = set()


class GarbageCollector(Periodic):
    """Runs Python's garbage collector on the same step on all ranks.

    Otherwise each rank pauses at a different step, and all the others wait for it. Automatic
    collection is off during training steps, but stays on in evaluations and forked loader workers.
    """

    every: When = 1000
    """The steps after which to collect: a number of steps, a time string or a schedule."""
    generation: Literal[0, 1, 2] = 2
    """The oldest generation to collect: 0, 1 or 2. Below 2 it is faster, but reference cycles that
    have reached an older generation are never freed."""

    def on_start(self, run: Run) -> None:
        self._turns = Turns(self.every)

    def on_stage_start(self, run: Run) -> None:
        super().on_stage_start(run)
        self._restore_gc()

    def on_step_start(self, run: Run) -> None:
        if gc.isenabled():
            _enable_gc_after_fork()
            _disabled_by.add(id(self))
            gc.disable()

    def on_close(self, run: Run) -> None:
        self._restore_gc()

    def _act(self, run: Run, turn: str) -> None:
        gc.collect(self.generation)

    def _restore_gc(self) -> None:
        if id(self) in _disabled_by:
            _disabled_by.remove(id(self))
            gc.enable()


@functools.cache
def _enable_gc_after_fork() -> None:
    """Turn automatic collection back on in forked loader workers, where no callback collects.

    A fork hook cannot be removed, so it is registered once and checks `_disabled_by`.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: gc.enable() if _disabled_by else None)
