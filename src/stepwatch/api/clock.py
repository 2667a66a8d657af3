"""How far a run has come."""

from typing import Any, Literal, NamedTuple, TypeAlias, get_args


class Reading(NamedTuple):
    """The clock as all ranks agreed on it at one update. `None` is unknown."""

    step: int = 0
    epoch: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    elapsed_s: float = 0.0
    progress: float | None = 0.0


class Clock:
    """A run's counters. They are the same on every rank, and carry on after a resume."""

    def __init__(self) -> None:
        self.step = 0
        """Completed updates, skipped ones included."""
        self.batch_in_epoch = 0
        """Micro-batches that this epoch has started."""
        self.epoch = 0
        """Completed epochs."""
        self.total_steps: int | None = None
        self.total_epochs: int | None = None
        self.batches_per_epoch: int | None = None
        self.previous = self.latest = self.epoch_start = Reading()

    @property
    def samples(self) -> int | None:
        """Samples over all data-parallel ranks."""
        return self.latest.samples

    @property
    def tokens(self) -> int | None:
        """Tokens over all data-parallel ranks, padding left out."""
        return self.latest.tokens

    @property
    def elapsed_s(self) -> float:
        """Rank 0's wall time in this run and those it resumes, as of the latest update."""
        return self.latest.elapsed_s

    @property
    def progress(self) -> float | None:
        """The share of the run that is done, if its length is known."""
        return self.latest.progress

    @property
    def steps_left(self) -> float | None:
        """Updates still to come. For a total in epochs, at this run's updates per epoch so far."""
        estimates: list[float] = []
        if self.total_steps:
            estimates.append(self.total_steps - self.step)
        if self.total_epochs and (done := self.epochs_done):
            estimates.append((self.total_epochs - done) * self.step / done)
        return max(0.0, min(estimates)) if estimates else None

    def begin_at(self, step: int) -> None:
        """In a run whose earlier steps, up to the present epoch, were not watched."""
        self.step = step
        self.previous = self.latest = self.epoch_start = Reading(step, self.epoch)

    def advance(self, samples: int | None, tokens: int | None, elapsed_s: float) -> None:
        """Take in what the ranks agreed on for the update in progress."""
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

    def finish_epoch(self) -> None:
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
        """With the share of this epoch's batches that have started, if its length is known."""
        if not self.batches_per_epoch:
            return None
        return self.epoch + self.batch_in_epoch / self.batches_per_epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epoch": self.epoch,
            "batch_in_epoch": self.batch_in_epoch,
            "previous": self.previous._asdict(),
            "epoch_start": self.epoch_start._asdict(),
            "latest": self.latest._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.epoch = state["epoch"]
        self.batch_in_epoch = state["batch_in_epoch"]
        self.previous = Reading(**state["previous"])
        self.epoch_start = Reading(**state["epoch_start"])
        self.latest = Reading(**state["latest"])


def _add(total: int | None, more: int | None, *, first: bool) -> int | None:
    """A total is unknown until something has been counted; later gaps add nothing."""
    if more is None:
        return None if first else total
    return (total or 0) + more


Pause: TypeAlias = Literal["evaluation", "saving", "idle"]
"""Times without a rhythm. `idle` is before the first step, between epochs and after the last."""

Phase: TypeAlias = Literal["data", "forward", "backward", "sync", "optimizer", "between", Pause]
"""`sync` waits for the other ranks, and `between` is whatever the loop does around a batch."""


Stage: TypeAlias = Literal["train", "validation", "test", "predict"]

STAGES: tuple[Stage, ...] = get_args(Stage)
