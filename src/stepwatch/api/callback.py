"""The base class of every callback."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypeVar

from stepwatch.api.arrays import Array
from stepwatch.api.clock import Phase
from stepwatch.api.host import Capability
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Checkpoint, Row
from stepwatch.api.run import Run
from stepwatch.utils.configurable import Configurable
from stepwatch.utils.misplaced import refuse_if_a_trainer_asks

T = TypeVar("T")
Hook = TypeVar("Hook", bound=Callable[..., Any])
ResultsNeeded: TypeAlias = Literal["now", "later", "later, with nonfinite skipped", "never"]


class Callback(Configurable):
    """The base class of every callback.

    Declare arguments as annotated class fields, and override the hooks that you need. Every hook
    runs on every rank, on the training thread. The hooks are listed in the order of a run.

    Attributes:
        needs: The capabilities that this callback uses. If the trainer lacks one, stepwatch raises
            `UnsupportedError` before training.
        critical: If true, an exception in a hook ends the run. If false, the first one is logged
            and training continues.
        restore_on_rollback: Whether a rollback restores this callback's `state_dict()` along with
            the weights. With `None`, it does if the state contains a tensor or an array.
    """

    needs: ClassVar[tuple[Capability, ...]] = ()
    critical: ClassVar[bool] = False
    restore_on_rollback: ClassVar[bool | None] = None

    def on_before_start(self, ranks: Ranks) -> None:
        """Called before any folder is touched, possibly twice. An exception here ends the launch.

        Args:
            ranks: The processes of the run. There is no `Run` yet.
        """

    def on_start(self, run: Run) -> None:
        """The run starts. Any saved state is already loaded. Install hooks and open files here.

        Args:
            run: The run.
        """

    def on_stage_start(self, run: Run) -> None:
        """Training, validation, testing or prediction begins.

        Args:
            run: The run. `run.stage` names the stage.
        """

    def on_epoch_start(self, run: Run) -> None:
        """A pass over the training data begins.

        Args:
            run: The run.
        """

    def on_step_start(self, run: Run) -> None:
        """A training step begins, before its first micro-batch.

        Args:
            run: The run.
        """

    def on_batch_start(self, run: Run, batch: Any) -> None:
        """A micro-batch begins, in any stage.

        Args:
            run: The run.
            batch: The micro-batch, or `None` if the loop did not pass it.
        """

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        """A training micro-batch has its loss, and backward has not run yet.

        Args:
            run: The run.
            loss: The loss, before it is divided for accumulation or scaled for mixed precision.

        Returns:
            A loss to use in its place, or `None` to keep it.
        """
        return None

    def on_batch_end(self, run: Run) -> None:
        """A micro-batch is done, in any stage. In training, its backward pass has run.

        Args:
            run: The run.
        """

    def on_gradients(self, run: Run) -> None:
        """The gradients are reduced and unscaled, but not yet measured or clipped.

        This is the place to edit `.grad`. It is also the last hook in which one rank alone can
        call `run.request_skip()` for this step.

        Args:
            run: The run.
        """

    def on_attempt(self, run: Run) -> None:
        """`run.update.vitals` are known, and `run.host.reruns` can still have the step run again.

        A rerun calls `on_gradients` and this hook again. It calls the batch hooks again only in
        callbacks that override `on_loss`. Do not change the gradients here.

        Args:
            run: The run.
        """

    def on_before_update(self, run: Run) -> None:
        """The step is measured: `run.loss`, `run.grad_norm` and `run.statistic()` are available.

        Gradients that you edit here are still clipped, but the guards and `grad/norm` have seen
        them before your edit.

        Args:
            run: The run.
        """

    def on_before_optimizer(self, run: Run) -> None:
        """The update will be applied: no callback has skipped it. Clipping comes next.

        Args:
            run: The run.
        """

    def on_after_update(self, run: Run) -> None:
        """The optimizer has changed the weights. Not called after a skip or an fp16 overflow.

        Args:
            run: The run.
        """

    def on_step_end(self, run: Run) -> None:
        """The step is complete, whether applied or skipped, and the scheduler has stepped.

        Args:
            run: The run.
        """

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        """The metrics of an earlier step are available as floats, the same on every rank.

        Args:
            run: The run.
            step: The step that the metrics belong to.
            metrics: The values by key.
        """

    def on_row(self, run: Run, row: Row) -> None:
        """Like `on_metrics`, but with this rank's local metrics too, so it can differ by rank.

        It is also called for the last rows after a crash. Use it for output, not for decisions.

        Args:
            run: The run.
            row: The step, its time and its metrics.
        """

    def on_rollback(self, run: Run) -> None:
        """The ranks have agreed to roll back. A callback that keeps snapshots restores one here.

        Args:
            run: The run. `run.health.rollback_reason` says why.
        """

    def on_after_rollback(self, run: Run) -> None:
        """A snapshot has been restored. The step count continues from where it was.

        Args:
            run: The run.
        """

    def on_save(self, run: Run) -> None:
        """A checkpoint is about to be written. All metrics so far have been delivered.

        Args:
            run: The run.
        """

    def on_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        """A stepwatch checkpoint has been committed, and its files are complete.

        After a background write this comes some steps later, and at the latest when the run
        closes. It is not called for a failed save, or for checkpoints that a trainer writes alone.

        Args:
            run: The run.
            checkpoint: Its step and its location.
        """

    def on_preempted(self, run: Run, folder: str) -> None:
        """The run has stopped for a preemption. If it is saved, `on_checkpoint` has been called.

        Args:
            run: The run. Call `run.request_exit()` to end the process.
            folder: The path or URL of the folder that holds the checkpoints.
        """

    def on_epoch_end(self, run: Run) -> None:
        """A pass over the training data is complete. Not called for one that was cut short.

        Args:
            run: The run.
        """

    def on_stage_end(self, run: Run) -> None:
        """A stage ends. Its metrics have been delivered.

        Args:
            run: The run. `run.stage` names the stage.
        """

    def on_finish(self, run: Run) -> None:
        """The run has ended without an error or a preemption, and its last checkpoint is saved.

        Args:
            run: The run.
        """

    def on_close(self, run: Run) -> None:
        """Remove what `on_start` installed. Always called, possibly twice.

        Args:
            run: The run. `run.error` is the exception that ended it, if any.
        """

    def on_phase(self, run: Run, phase: Phase) -> None:
        """A phase of the step begins, or an evaluation moves on. For profilers and watchdogs.

        Args:
            run: The run.
            phase: `data`, `forward`, `backward`, `sync`, `optimizer`, `between`, `evaluation`,
                `saving` or `idle`.
        """

    def on_mark(self, run: Run, name: str, topic: str | None) -> None:
        """The trainer reports an event that has no duration. For profilers.

        Args:
            run: The run.
            name: The event, such as `zero_grad` or `checkpoint load`.
            topic: What the event belongs to, or `None` for the current stage.
        """

    def on_model_change(self, run: Run) -> None:
        """A callback has changed the model or the loss on purpose, so the loss may jump.

        Args:
            run: The run.
        """

    def get_needs(self) -> tuple[Capability, ...]:
        """Return `needs`. Override this if the needs depend on the callback's arguments."""
        return self.needs

    def results_needed(self, run: Run) -> ResultsNeeded:
        """Return when this callback needs the current step's loss, norm and counts.

        On a GPU, a step waits for them only if some callback answers `now`. This is asked just
        before the update, and the answer must be the same on all ranks. A subclass that overrides
        a hook of the step must override this too, or it counts as `now`.

        Args:
            run: The run.

        Returns:
            `now`, which is the default. Or `later`: `on_before_update` and `on_step_end` may then
            come after the next step's backward pass. `run` describes the earlier step in them, but
            the model has moved on, and the update can no longer be skipped. With
            `later, with nonfinite skipped`, the device itself skips a step whose loss or gradients
            are not finite. Or `never`: the hooks come on time, but may find no results in `run`.
        """
        return "now"

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints, as tensors and plain Python values.

        Schedules in the callback's fields are saved for you. In MindSpore the state must be JSON.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state on a resume, before `on_start`, or on a rollback.

        Args:
            state: What `state_dict` returned. On a resume, its tensors are on the CPU.
        """

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            # `isinstance` falls back on this, which is all that some trainers ask of a callback.
            refuse_if_a_trainer_asks(type(self), sys._getframe(1))
            return type(self)


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
# A callback written for the first release may have a field or an attribute with one of these names.
_LATER_HOOKS = {
    *("on_before_start", "on_before_optimizer", "on_row", "on_after_rollback", "on_checkpoint"),
    *("on_preempted", "on_finish", "on_phase", "on_mark", "on_model_change", "on_attempt"),
}


def read_only(hook: Hook) -> Hook:
    """Decorate a hook to promise that it never changes a gradient.

    `on_before_update`, `on_before_optimizer` and `on_phase` run between measuring the gradients and
    clipping them. Unless all such hooks have this decorator, stepwatch measures the gradients a
    second time before it clips.

    Args:
        hook: The method.
    """
    hook.is_read_only = True  # type: ignore[attr-defined]
    return hook


def overrides(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    if hook in _LATER_HOOKS and hook in vars(callback):
        return False
    return getattr(method, "__func__", method) is not getattr(Callback, hook)


def by_unique_name(callbacks: Sequence[T]) -> dict[str, T]:
    """Key each callback by its class name, with `#2` and so on for further ones of that class."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named
