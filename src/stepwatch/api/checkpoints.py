"""Copies of the training state, on disk and in memory."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from stepwatch.api.arrays import Array


class Checkpoints(Protocol):
    """Saves checkpoints and marks suspect ones. This is `run.host.checkpoints`.

    All ranks must call each method together. To save from a callback, use `run.request_save()`.

    Attributes:
        interrupts_evaluation: Whether the engine checks for a preemption between the batches of an
            evaluation.
        saves_regularly: Whether the run has a `CheckpointSaver` whose checkpoints can be resumed
            from.
    """

    interrupts_evaluation: bool
    saves_regularly: bool

    def save(self) -> None:
        """Have a checkpoint saved before the next step. Only the engine calls this.

        The implementation must do the saving inside `Engine.saving`.
        """

    def distrust(self, since_step: int, reason: str) -> list[str]:
        """Mark this run's recent checkpoints as suspect, so that a resume skips them.

        Checkpoints that a trainer wrote without stepwatch are not marked. If no checkpoint would be
        left, the oldest one from before `run.health.doubted_since` is not marked either.

        Args:
            since_step: The first step whose checkpoint is suspect.
            reason: Why. It is written to `suspect.txt` in each marked checkpoint.

        Returns:
            The paths or URLs of the marked checkpoints.
        """

    def trust(self, locations: Collection[str]) -> None:
        """Remove the marks that `distrust` has made, because the suspicion was wrong.

        Args:
            locations: What `distrust` returned.
        """

    def restorable_steps(self) -> list[int]:
        """Return the steps of this run's full checkpoints that are not suspect, newest first."""

    def restore(self, step: int) -> bool:
        """Load a checkpoint's weights and optimizer state, as a snapshot would restore them.

        The step count, the learning rates and the position in the data stay as they are.

        Args:
            step: One of `restorable_steps()`.

        Returns:
            False if the checkpoint is damaged or no longer fits the model. Nothing is then changed.
        """

    def mark_weights(self) -> None:
        """Note which weights the model has as an evaluation begins. Only the engine calls this.

        `interrupt_evaluation` does not save if the weights have been swapped since then.
        """

    def interrupt_evaluation(self) -> None:
        """Save for a preemption in the middle of an evaluation. Only the engine calls this."""

    def close(self, error: BaseException | None = None) -> None:
        """Wait for any save in progress, at the end of the run. Only the engine calls this.

        Args:
            error: The exception that is ending the run, if any. If there is one, no collective is
                used.
        """


class NativeCheckpoints(Checkpoints):
    """Passes a request to save on to the trainer, in a run without stepwatch checkpoints.

    Args:
        save: Makes the trainer write a checkpoint of its own.
    """

    interrupts_evaluation = saves_regularly = False

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save

    def save(self) -> None:
        self._save()

    def distrust(self, since_step: int, reason: str) -> list[str]:
        return []

    def trust(self, locations: Collection[str]) -> None:
        pass

    def restorable_steps(self) -> list[int]:
        return []

    def restore(self, step: int) -> bool:
        return False

    def mark_weights(self) -> None:
        pass

    def interrupt_evaluation(self) -> None:
        pass

    def close(self, error: BaseException | None = None) -> None:
        pass


class Snapshots(Protocol):
    """Copies this rank's training state to CPU memory and back. This is `run.host.snapshots`.

    No method uses a collective. All ranks must restore the same step, or their weights differ.
    """

    def take(self) -> object | None:
        """Copy this rank's weights, buffers and optimizer state to CPU memory.

        Returns:
            An object to pass to `restore`, or `None` while the model has uninitialized lazy
            parameters.
        """

    def restore(self, snapshot: Any) -> None:
        """Load a snapshot into the model and the optimizers. Learning rates stay as they are.

        Args:
            snapshot: What `take` returned. It can be restored any number of times.
        """

    def include(self, part: Any) -> None:
        """Add an object's state to all later snapshots. It is restored after the weights.

        Args:
            part: An object with `state_dict()` and `load_state_dict()`.
        """

    def size_bytes(self, count: int) -> int:
        """Return how many bytes of CPU memory snapshots would take on this rank now.

        Args:
            count: The number of snapshots.
        """

    def keep_running_statistics(self) -> None:
        """Copy the model's buffers, such as BatchNorm statistics. Only the engine calls this."""

    def put_back_running_statistics(self, condition: Array | None = None) -> None:
        """Restore those buffers after a skipped step. Only the engine calls this.

        Args:
            condition: If given, a boolean on the device that says whether to restore them.
        """
