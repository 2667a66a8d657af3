"""The base classes of the GPU diagnostics: `Periodic` acts at intervals, `Windowed` records."""

import copy
import time
from typing import Any

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Clock, Phase, Reading, Stage
from stepwatch.api.run import Run
from stepwatch.api.schedules import Moment, Schedule, When, as_schedule


class Turns:
    """Evaluates a schedule in every stage, by counting "turns".

    In training, a turn is one step together with the validation that follows it. In a test, a
    prediction or a stand-alone validation, a turn is one batch.
    """

    def __init__(self, when: When) -> None:
        self._schedule = as_schedule(when)
        self._is_training = False
        self._batch_schedule: Schedule | None = None
        self._clock = Clock()
        self._started = 0.0
        self._is_due = False
        self.stage: Stage = "train"
        self.number = 0

    @property
    def counts_batches(self) -> bool:
        return self._batch_schedule is not None

    @property
    def name(self) -> str:
        return f"{self.stage}-batch{self.number}" if self.counts_batches else f"step{self.number}"

    @property
    def is_due(self) -> bool:
        """Whether the schedule selects the latest turn."""
        return self._is_due

    def enter_stage(self, run: Run) -> None:
        self._is_training |= run.stage == "train"
        if run.stage != "train" and not (run.stage == "validation" and self._is_training):
            # Use a copy, so that a stateful schedule keeps its position in training.
            self._batch_schedule, self._clock = copy.deepcopy(self._schedule), Clock()
            self.stage, self.number, self._started = run.stage, 0, time.perf_counter()
            self._is_due = False

    def leave_stage(self) -> None:
        if self._batch_schedule:
            self._batch_schedule, self._is_due = None, False

    def begin_step(self, run: Run) -> bool:
        """Return whether the current or coming step is due. It is safe to call this twice."""
        self._batch_schedule, self.stage, self.number = None, "train", run.clock.step + 1
        self._is_due = run.due_next(self._schedule)
        return self._is_due

    def begin_batch(self, run: Run) -> bool:
        assert self._batch_schedule is not None
        self.number += 1
        now = Reading(self.number, 0, None, None, time.perf_counter() - self._started, None)
        self._clock = Clock(step=self.number, previous=self._clock.latest, latest=now)
        moment = Moment(self.number, self._clock, run.rank, run.local_rank, lambda _: None)
        self._is_due = self._batch_schedule.fires(moment)
        return self._is_due

    def end_step(self, run: Run) -> bool:
        """Return whether the step that just ended is due.

        Asking at the end lets a schedule in epochs or samples select the step that completes its
        interval.
        """
        self._batch_schedule, self.stage, self.number = None, "train", run.step
        self._is_due = run.due(self._schedule)
        return self._is_due


class Periodic(Callback):
    """Calls `_act` at the end of each step, or evaluation batch, that the schedule selects."""

    _turns: Turns | None = None
    """`None` while the callback is idle."""

    def on_stage_start(self, run: Run) -> None:
        if self._turns:
            self._turns.enter_stage(run)

    def on_step_end(self, run: Run) -> None:
        if self._turns and self._turns.end_step(run):
            self._act(run, self._turns.name)

    def on_batch_end(self, run: Run) -> None:
        turns = self._turns
        if turns and run.stage != "train" and turns.counts_batches and turns.begin_batch(run):
            self._act(run, turns.name)

    def on_stage_end(self, run: Run) -> None:
        turns = self._turns
        if turns and run.stage == "validation" and turns.is_due and not turns.counts_batches:
            self._act(run, f"{turns.name}-validation")
        if turns:
            turns.leave_stage()

    def _act(self, run: Run, turn: str) -> None:
        raise NotImplementedError


class Windowed(Callback):
    """Records windows of consecutive due turns. A window includes its first wait for data."""

    _turns: Turns | None = None
    """`None` while the callback is idle."""
    _window: tuple[str, int] | None = None
    """The name and the number of the open window's first turn."""
    _last_turn: int = 0
    _max_turns: float = float("inf")

    def on_stage_start(self, run: Run) -> None:
        if self._turns:
            self._turns.enter_stage(run)
            if self._turns.counts_batches:
                self._close_window(run)

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        if phase == "data" and run.stage == "train":
            self.on_step_start(run)

    def on_step_start(self, run: Run) -> None:
        if self._turns:
            self._update_window(run, self._turns, self._turns.begin_step(run))

    def on_step_end(self, run: Run) -> None:
        if self._window:
            self._last_turn = run.step
        if run.step_starts_after_forward:  # The next forward pass comes before any other hook.
            self.on_step_start(run)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        turns = self._turns
        if turns and run.stage != "train" and turns.counts_batches:
            self._update_window(run, turns, turns.begin_batch(run))
            self._last_turn = turns.number

    def on_stage_end(self, run: Run) -> None:
        if self._turns and (run.stage == "train" or self._turns.counts_batches):
            self._close_window(run)
            self._turns.leave_stage()

    def on_close(self, run: Run) -> None:
        self._turns = None
        if self._window and run.stage == "train" and run.step > run.clock.step:
            self._last_turn = run.step  # The step that crashed.
        self._close_window(run)

    def _update_window(self, run: Run, turns: Turns, is_due: bool) -> None:
        if self._window and (not is_due or turns.number - self._window[1] >= self._max_turns):
            self._close_window(run)
        if is_due and not self._window:
            self._window, self._last_turn = (turns.name, turns.number), turns.number - 1
            try:
                with run.paused():
                    self._start_recording(run)
            except Exception:
                self._turns = self._window = None
                raise

    def _close_window(self, run: Run) -> None:
        window, self._window = self._window, None
        if window:
            name, first = window
            name += f"-{self._last_turn}" * (self._last_turn > first)
            with run.paused():
                has_run = self._last_turn >= first  # The window's step may never have come.
                self._stop_recording(run, f"rank{run.rank}-{name}" if has_run else None)

    def _start_recording(self, run: Run) -> None:
        raise NotImplementedError

    def _stop_recording(self, run: Run, name: str | None) -> None:
        """Stop recording and save the result as `name`. With `None`, discard it."""
        raise NotImplementedError


def warn_idle(callback: Callback, run: Run, reason: str) -> None:
    run.warn(f"{type(callback).__name__} is idle: {reason}")
