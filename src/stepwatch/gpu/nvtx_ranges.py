"""`Nvtx`: labels a profiler's timeline with the run's epochs, steps and phases."""

import importlib.util
import os
from typing import Any, NamedTuple

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Phase
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu.tool import Turns, warn_idle

# RGB values, because without matplotlib the nvtx package knows only a few colour names.
_COLOURS = {
    "train": 0x008000,
    "validation": 0x0000FF,
    "test": 0x800080,
    "predict": 0xFFFF00,
    "checkpoint": 0xFFA500,
    "error": 0xFF0000,
}
_IN_A_STEP = ("forward", "backward", "sync", "optimizer")


class _Range(NamedTuple):
    domain: str
    name: str


def why_no_nvtx() -> str | None:
    if importlib.util.find_spec("nvtx") is None:
        return "nvtx is not installed: pip install 'stepwatch[nvtx]'"
    return None


class Nvtx(Callback):
    """Emits nested NVTX ranges for epochs, steps and their phases, and marks for single events.

    It needs the `nvtx` extra, and a profiler that records the ranges, such as `Nsys`.
    """

    schedule: When = 1
    """The steps that get ranges: a number of steps, a time string or a schedule."""

    _nvtx: Any = None

    def on_start(self, run: Run) -> None:
        self._turns = Turns(self.schedule)
        self._open: list[_Range] = []
        self._epoch: _Range | None = None
        self._step: _Range | None = None
        self._batch: _Range | None = None
        self._phase: Phase = "idle"
        if reason := why_no_nvtx():
            warn_idle(self, run, reason)
            return
        self._nvtx = importlib.import_module("nvtx")
        if "NVTX_INJECTION64_PATH" not in os.environ:
            warn_idle(self, run, "no profiler is listening. Add Nsys(), or start under nsys.")

    def on_stage_start(self, run: Run) -> None:
        self._turns.enter_stage(run)
        self._batch = None
        self._update_ranges(run)

    def on_epoch_start(self, run: Run) -> None:
        self._epoch, self._phase = _Range("train", f"epoch {run.clock.epoch + 1}"), "between"
        self._update_ranges(run)

    def on_epoch_end(self, run: Run) -> None:
        self._epoch = None
        self._update_ranges(run)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if run.stage != "train":
            turns = self._turns
            is_due = turns.begin_batch(run) if turns.counts_batches else turns.is_due
            self._batch = _Range(run.stage, "forward") if is_due else None
            self._update_ranges(run)

    def on_batch_end(self, run: Run) -> None:
        self._batch = None
        self._update_ranges(run)

    def on_stage_end(self, run: Run) -> None:
        self._turns.leave_stage()

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        self._phase = phase
        if run.error is not None:  # Mark it now, because Nsys may close before this callback.
            self.on_close(run)
            return
        is_in_step = run.step > run.clock.step
        if run.stage == "train" and phase != "evaluation":
            self._batch = None
            if phase == "data" or (phase in _IN_A_STEP and self._step is None):
                is_due = self._turns.begin_step(run)
                if is_due and is_in_step:
                    self._step = _Range("train", f"step {run.step}")
            if not is_in_step:
                self._step = None
        self._update_ranges(run)

    def on_mark(self, run: Run, name: str, topic: str | None) -> None:
        if topic or self._step:
            self._mark(name, topic or run.stage)

    def on_close(self, run: Run) -> None:
        if self._nvtx and run.error is not None:
            self._mark(f"exception {type(run.error).__name__}", "error")
        if self._nvtx:
            self._set_ranges([])
        self._nvtx = None

    def _mark(self, name: str, domain: str) -> None:
        if self._nvtx:
            self._nvtx.mark(name, color=_COLOURS[domain], domain=domain)

    def _update_ranges(self, run: Run) -> None:
        """Derive the open ranges from the run's state, so that no code path can leave one open."""
        if self._nvtx is None:
            return
        wanted, phase, is_due = [self._epoch, self._step], self._phase, self._turns.is_due
        if run.stage != "train":
            is_shown = is_due or self._turns.counts_batches
            wanted += [_Range(run.stage, run.stage) if is_shown else None, self._batch]
        if phase == "saving":
            wanted.append(_Range("checkpoint", "checkpoint"))
        elif is_due and (phase == "data" or (phase in _IN_A_STEP and self._step)):
            wanted.append(_Range("train", phase))
        self._set_ranges([each for each in wanted if each])

    def _set_ranges(self, wanted: list[_Range]) -> None:
        while self._open != wanted[: len(self._open)]:
            self._nvtx.pop_range(domain=self._open.pop().domain)
        for domain, name in wanted[len(self._open) :]:
            self._nvtx.push_range(name, color=_COLOURS[domain], domain=domain)
            self._open.append(_Range(domain, name))
