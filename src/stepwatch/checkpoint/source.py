"""What checkpointing needs from a trainer's adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from stepwatch.api.arrays import Scalar
from stepwatch.api.records import Checkpoint
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload
from stepwatch.checkpoint.settings import Changes

Writer: TypeAlias = Callable[[Path], None]


class StateCheck(NamedTuple):
    """The outcome of comparing one rank's loaded state with its fingerprint."""

    put_back: Sequence[str]
    """What the load had left out or altered, and stepwatch has restored."""
    differs: Sequence[str]


class Source(ABC):
    """A trainer's side of checkpointing. It must be able to save, and the rest is optional."""

    may_go_on = False
    """Whether the script may raise its total once that is reached."""

    @abstractmethod
    def capture(self, *, weights_only: bool) -> Payload: ...

    @abstractmethod
    def weights_mark(self) -> object:
        """Return a cheap fingerprint that changes when the weights are swapped for others."""

    def weights_digest(self) -> str:
        """Return a text that differs if any weight does, as far as the trainer can tell."""
        return str(self.weights_mark())

    def pinned_steps(self) -> Sequence[int]:
        """Return the steps whose checkpoints the trainer still needs, such as its best one."""
        return ()

    def after_save(self, checkpoint: Checkpoint | None) -> None:  # noqa: B027
        """A save has ended. `checkpoint` is `None` if it failed. Called on all ranks."""

    def batch_checksum(self, batch: Any) -> Scalar | None:
        """Return a number that differs for another batch, without waiting for the device."""
        return None

    def check_state(self, resume: Resume, changed: Changes) -> StateCheck | None:
        """Compare the loaded state with the checkpoint's fingerprint, if any, and mend it."""
        return None

    def find_state(self, resume: Resume) -> Callable[[], None] | None:
        """Return a function that loads a checkpoint for a rollback. `None` if it does not fit."""
        return None

    def follow_evaluations(self) -> None:  # noqa: B027
        """Start looking for evaluations that swap in other weights, for `scored_weights`."""

    def scored_weights(self) -> Writer | None:
        """If this step's evaluation ran on other weights, return a function that writes them."""
        return None

    def delivered_weights(self) -> Writer | None:
        """If the weights were replaced since the last save, return a function that writes them."""
        return None

    def deliver(self, resume: Resume) -> None:  # noqa: B027
        """Load the weights that a finished run delivered, if they are not those that it trained."""

    def has_reached_goal(self) -> bool:
        """Whether the trainer's own early stopping has ended the run."""
        return False
