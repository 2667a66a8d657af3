"""`HangWatchdog`: ends a job that has stopped moving, and says where it stood."""

import faulthandler
import time
import uuid
from pathlib import Path
from typing import Literal

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Phase
from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.run import Run
from stepwatch.guards.hang.heartbeat import Beat
from stepwatch.guards.hang.limits import Limits
from stepwatch.guards.hang.link import Link
from stepwatch.utils.errors import UnsupportedError


class HangWatchdog(Callback):
    """When nothing moves, writes each rank's stacks, names the one behind, and kills the job."""

    critical = True

    timeout: Seconds | None = None
    """The longest that training may stand still. By default 10 times the longest so far."""
    action: Literal["abort", "warn"] = "abort"
    """`warn` writes the same, and leaves the job running."""
    min_timeout: Seconds = 60
    """A learned limit is never shorter."""
    first_step_timeout: Seconds = "30min"
    """For the first step, which may compile, or the first three while the limit is learned."""
    evaluation_timeout: Seconds = "30min"
    """For each batch of an evaluation, or for all of one whose batches are not seen."""
    save_timeout: Seconds = "30min"
    """For a save."""

    _link: Link | None = None

    def on_start(self, run: Run) -> None:
        if not hasattr(faulthandler, "register"):
            raise UnsupportedError("HangWatchdog needs POSIX signals, which Windows does not have")
        self._limits = Limits(
            fixed_s=None if self.timeout is None else as_seconds(self.timeout),
            least_s=as_seconds(self.min_timeout),
            first_step_s=as_seconds(self.first_step_timeout),
            evaluation_s=as_seconds(self.evaluation_timeout),
            saving_s=as_seconds(self.save_timeout),
        )
        self._first_step = run.clock.step
        self._beat = Beat(0, run.clock.step, 0, "idle", 0.0, 0.0, True)
        name = run.ranks.on_rank_zero(
            lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        )
        self._folder = run.artifacts.folder / f"hang-{name}"
        self._link = Link(run, self._folder, self._next(run, "idle"), aborts=self.action == "abort")

    def on_close(self, run: Run) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
            Path(f"{self._folder}.busy").unlink(missing_ok=True)

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        if self._link:
            self._link.heartbeat.write(self._next(run, phase))

    def _next(self, run: Run, phase: Phase) -> Beat:
        last, limits = self._beat, self._limits
        allowance = limits.allowance(phase, run.clock.step - self._first_step)
        step = run.clock.step + 1 if phase == "data" else run.step
        self._beat = Beat(
            last.number + 1,
            step,
            last.in_step + 1 if step == last.step else 0,
            phase,
            allowance or limits.step_s,
            limits.step_s,
            allowance is not None,
        )
        return self._beat
