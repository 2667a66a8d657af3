"""A run's counters, and the names of its stages and phases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

from stepwatch.utils.errors import ConfigError, unknown

Stage: TypeAlias = Literal["train", "validation", "test", "predict"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Pause: TypeAlias = Literal["evaluation", "saving", "idle"]
"""Time outside the steps. `idle` is before the first step, between epochs and at the end."""
Phase: TypeAlias = Literal["data", "forward", "backward", "sync", "optimizer", "between", Pause]
"""`sync` is the wait for the other ranks. `between` is the loop's own code between batches."""


class Reading(NamedTuple):
    """The clock's counters at the end of one step. `None` means unknown.

    Attributes:
        step: The completed steps.
        epoch: The completed epochs.
        samples: The samples so far, over all data-parallel ranks.
        tokens: The tokens so far, over all data-parallel ranks, without padding.
        elapsed_s: Rank 0's wall time in seconds, over all launches of the run.
        progress: The completed fraction of the run, from 0 to 1.
    """

    step: int = 0
    epoch: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    elapsed_s: float = 0.0
    progress: float | None = 0.0


_ZERO = Reading()


@dataclass(eq=False, kw_only=True)
class Clock:
    """A run's counters. They are the same on every rank, and continue after a resume.

    Only the engine moves the clock. Everything else reads it.

    Attributes:
        step: The completed steps, including skipped ones.
        epoch: The completed epochs.
        batch_in_epoch: The micro-batches that have started in this epoch.
        total_steps: The length of the run in steps, if it is known.
        total_epochs: The length of the run in epochs, if it is known.
        batches_per_epoch: The micro-batches in an epoch, if that is known.
        latest: The counters as of the latest step.
        previous: The counters as of the step before it.
        epoch_start: The counters as of the start of this epoch.
        complete: Set while the latest step's counts are still on the device, and `latest` lacks
            them. It waits, and returns the whole reading.
    """

    step: int = 0
    epoch: int = 0
    batch_in_epoch: int = 0
    total_steps: int | None = None
    total_epochs: int | None = None
    batches_per_epoch: int | None = None
    latest: Reading = _ZERO
    previous: Reading = _ZERO
    epoch_start: Reading = _ZERO
    complete: Callable[[], Reading] | None = None

    @property
    def samples(self) -> int | None:
        """The samples so far, over all data-parallel ranks."""
        return self._whole.samples

    @property
    def tokens(self) -> int | None:
        """The tokens so far, over all data-parallel ranks, without padding."""
        return self._whole.tokens

    @property
    def _whole(self) -> Reading:
        complete = self.complete
        return complete() if complete else self.latest

    @property
    def elapsed_s(self) -> float:
        """Rank 0's wall time in seconds, over all launches of the run, as of the latest step."""
        return self.latest.elapsed_s

    @property
    def progress(self) -> float | None:
        """The completed fraction of the run, from 0 to 1, if its length is known."""
        return self.latest.progress

    @property
    def steps_left(self) -> float | None:
        """The remaining steps. For a total in epochs, it is estimated from the steps so far."""
        estimates: list[float] = []
        if self.total_steps:
            estimates.append(self.total_steps - self.step)
        if self.total_epochs and (done := self.epochs_done):
            estimates.append((self.total_epochs - done) * self.step / done)
        return max(0.0, min(estimates)) if estimates else None

    @property
    def is_at_total(self) -> bool:
        """Whether the run has reached its total of steps or of epochs."""
        return (self.total_steps is not None and self.step >= self.total_steps) or (
            self.total_epochs is not None and self.epoch >= self.total_epochs
        )

    def begin_at(self, step: int) -> None:
        """Start counting in a run whose earlier steps were trained without stepwatch.

        Args:
            step: The steps completed so far.
        """
        self.step = step
        self.previous = self.latest = self.epoch_start = Reading(step, self.epoch)

    def advance(self, samples: int | None, tokens: int | None, elapsed_s: float) -> None:
        """Add the counts of the step in progress.

        Args:
            samples: The step's samples over all ranks, or `None` if they are unknown.
            tokens: The step's tokens over all ranks, or `None` if they are unknown.
            elapsed_s: The run's wall time so far, in seconds.
        """
        self.previous = self.latest
        self.latest = Reading(
            self.step + 1,
            self.epoch,
            _add(self.samples, samples, first=self.step == 0),
            _add(self.tokens, tokens, first=self.step == 0),
            elapsed_s,
            self._progress_at(self.step + 1),
        )
        if not self.batch_in_epoch:
            self.epoch_start = self.latest

    def correct(self, reading: Reading) -> None:
        """Replace the latest reading, whose counts have now arrived.

        Args:
            reading: The whole reading.
        """
        if self.epoch_start is self.latest:
            self.epoch_start = reading
        self.latest, self.complete = reading, None

    def finish_epoch(self) -> None:
        """Count an epoch as complete."""
        self.epoch_start = self.latest
        self.epoch += 1
        self.batch_in_epoch = 0

    def _progress_at(self, step: int) -> float | None:
        shares = []
        if self.total_steps:
            shares.append(step / self.total_steps)
        if self.total_epochs and (done := self.epochs_done) is not None:
            shares.append(done / self.total_epochs)
        return min(1.0, max(shares)) if shares else None

    @property
    def epochs_done(self) -> float | None:
        """The epochs so far, with a fraction for the current one, if its length is known."""
        if not self.batches_per_epoch:
            return None
        return self.epoch + self.batch_in_epoch / self.batches_per_epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the counters as plain values. The run's totals are not included."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "batch_in_epoch": self.batch_in_epoch,
            "previous": self.previous._asdict(),
            "epoch_start": self.epoch_start._asdict(),
            "latest": self._whole._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counters.

        Args:
            state: What `state_dict` returned.
        """
        self.step = state["step"]
        self.epoch = state["epoch"]
        self.batch_in_epoch = state["batch_in_epoch"]
        self.previous = Reading(**state["previous"])
        self.epoch_start = Reading(**state["epoch_start"])
        self.latest = Reading(**state["latest"])


def _add(total: int | None, more: int | None, *, first: bool) -> int | None:
    """A total is `None` until something has been counted. After that, an unknown count adds 0."""
    if more is None:
        return None if first else total
    return (total or 0) + more


def evaluation_stage(name: str) -> Stage:
    """Check the name that a user gave."""
    stages = [each for each in STAGES if each != "train"]
    if name not in stages:
        raise ConfigError(unknown("stage", name, stages))
    return cast(Stage, name)
