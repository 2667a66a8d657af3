"""What a schedule means outside training, where there are no steps."""

import copy
import time

from stepwatch.core.clock import Clock
from stepwatch.core.run import Run, Stage
from stepwatch.core.schedules import Moment, Schedule
from stepwatch.core.when import When, as_schedule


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
        self._clock.advance(None, None, time.perf_counter() - self._started)
        self._clock.step = self.number = self.number + 1
        moment = Moment(self.number, self._clock, run.rank, run.local_rank, lambda _: None)
        self._is_due = self._own.fires(moment)
        return self._is_due

    def end_step(self, run: Run) -> bool:
        """Asked only now, a schedule in epochs or samples picks the step that completes them."""
        self._own, self.stage, self.number = None, "train", run.step
        self._is_due = run.due(self._schedule)
        return self._is_due
