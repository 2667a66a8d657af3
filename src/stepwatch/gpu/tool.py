"""The two kinds of GPU tool: one acts now and then, one stays open for a stretch."""

import copy
import time
from typing import Any

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Clock, Phase, Reading, Stage
from stepwatch.api.run import Run
from stepwatch.api.schedules import Moment, Schedule, When, as_schedule


class Turns:
    """A turn is a step with the validation that follows it, or a batch of any other evaluation."""

    def __init__(self, when: When) -> None:
        self._schedule = as_schedule(when)
        self._is_training = False
        self._own: Schedule | None = None
        self._clock = Clock()
        self._started = 0.0
        self._is_due = False
        self.stage: Stage = "train"
        self.number = 0

    @property
    def counts_batches(self) -> bool:
        return self._own is not None

    @property
    def name(self) -> str:
        return f"{self.stage}-batch{self.number}" if self.counts_batches else f"step{self.number}"

    @property
    def is_due(self) -> bool:
        """Of the turn that began last."""
        return self._is_due

    def enter_stage(self, run: Run) -> None:
        self._is_training |= run.stage == "train"
        if run.stage != "train" and not (run.stage == "validation" and self._is_training):
            # A copy, since a schedule with state must not lose its place in training.
            self._own, self._clock = copy.deepcopy(self._schedule), Clock()
            self.stage, self.number, self._started = run.stage, 0, time.perf_counter()
            self._is_due = False

    def leave_stage(self) -> None:
        if self._own:
            self._own, self._is_due = None, False

    def begin_step(self, run: Run) -> bool:
        """The step in progress, or the coming one. It may be begun again."""
        self._own, self.stage, self.number = None, "train", run.clock.step + 1
        self._is_due = run.due_next(self._schedule)
        return self._is_due

    def begin_batch(self, run: Run) -> bool:
        assert self._own is not None
        self.number += 1
        now = Reading(self.number, 0, None, None, time.perf_counter() - self._started, None)
        self._clock = Clock(step=self.number, previous=self._clock.latest, latest=now)
        moment = Moment(self.number, self._clock, run.rank, run.local_rank, lambda _: None)
        self._is_due = self._own.fires(moment)
        return self._is_due

    def end_step(self, run: Run) -> bool:
        """Asked only now, a schedule in epochs or samples picks the step that completes them."""
        self._own, self.stage, self.number = None, "train", run.step
        self._is_due = run.due(self._schedule)
        return self._is_due


class Periodic(Callback):
    """Acts at the end of each due turn."""

    _turns: Turns | None = None
    """`None` while it is idle."""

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
    """Keeps something open for each stretch of due turns, from the wait for their data on."""

    _turns: Turns | None = None
    """`None` while it is idle."""
    _window: tuple[str, int] | None = None
    """The name and the number of the first turn in it."""
    _last_turn: int = 0
    _max_turns: float = float("inf")

    def on_stage_start(self, run: Run) -> None:
        if self._turns:
            self._turns.enter_stage(run)
            if self._turns.counts_batches:
                self._shut(run)

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        if phase == "data" and run.stage == "train":
            self.on_step_start(run)

    def on_step_start(self, run: Run) -> None:
        if self._turns:
            self._follow(run, self._turns, self._turns.begin_step(run))

    def on_step_end(self, run: Run) -> None:
        if self._window:
            self._last_turn = run.step
        if run.step_starts_after_forward:  # The next forward pass comes before any other hook.
            self.on_step_start(run)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        turns = self._turns
        if turns and run.stage != "train" and turns.counts_batches:
            self._follow(run, turns, turns.begin_batch(run))
            self._last_turn = turns.number

    def on_stage_end(self, run: Run) -> None:
        if self._turns and (run.stage == "train" or self._turns.counts_batches):
            self._shut(run)
            self._turns.leave_stage()

    def on_close(self, run: Run) -> None:
        self._turns = None
        if self._window and run.stage == "train" and run.step > run.clock.step:
            self._last_turn = run.step  # The step that crashed.
        self._shut(run)

    def _follow(self, run: Run, turns: Turns, is_due: bool) -> None:
        if self._window and (not is_due or turns.number - self._window[1] >= self._max_turns):
            self._shut(run)
        if is_due and not self._window:
            self._window, self._last_turn = (turns.name, turns.number), turns.number - 1
            try:
                with run.paused():
                    self._open(run)
            except Exception:
                self._turns = self._window = None
                raise

    def _shut(self, run: Run) -> None:
        window, self._window = self._window, None
        if window:
            name, first = window
            name += f"-{self._last_turn}" * (self._last_turn > first)
            with run.paused():
                # It was opened for a step that never came.
                self._finish(run, f"rank{run.rank}-{name}" if self._last_turn >= first else None)

    def _open(self, run: Run) -> None:
        raise NotImplementedError

    def _finish(self, run: Run, name: str | None) -> None:
        """With no `name`, there is nothing worth keeping."""
        raise NotImplementedError


def say_idle(callback: Callback, run: Run, reason: str) -> None:
    run.warn(f"{type(callback).__name__} is idle: {reason}")
