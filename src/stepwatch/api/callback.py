"""The base class of every callback."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from stepwatch.api.clock import Phase
from stepwatch.api.host import Array, Capability, Ranks
from stepwatch.api.run import Run
from stepwatch.utils.configurable import Configurable
from stepwatch.utils.misplaced import refuse_if_a_trainer_asks

T = TypeVar("T")


class Callback(Configurable):
    """Reads a `Run` and asks it for things. Annotated fields are its configuration.

    The hooks stand in the order of a run. Only those that a subclass overrides are called.
    """

    needs: ClassVar[tuple[Capability, ...]] = ()
    """A host that lacks one of these refuses the callback."""

    critical: ClassVar[bool] = False
    """Whether an error in a hook ends the run. Otherwise it is reported once."""

    def on_start(self, run: Run) -> None:
        """The run starts, with any saved state already loaded. Install things here."""

    def on_stage_start(self, run: Run) -> None:
        """Training, validation, testing or prediction begins; `run.stage` says which."""

    def on_epoch_start(self, run: Run) -> None:
        """A pass over the training data begins."""

    def on_step_start(self, run: Run) -> None:
        """An update begins, before its first micro-batch."""

    def on_batch_start(self, run: Run, batch: Any) -> None:
        """A micro-batch begins, in any stage."""

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        """A micro-batch's training loss, before backward. Return a loss to replace it."""
        return None

    def on_batch_end(self, run: Run) -> None:
        """A micro-batch is done, in any stage. In training, its backward has run."""

    def on_gradients(self, run: Run) -> None:
        """Gradients are reduced, unscaled and not clipped. One rank can still skip the step."""

    def on_before_update(self, run: Run) -> None:
        """The ranks have agreed: `run.update` and `run.statistic` give global values."""

    def on_after_update(self, run: Run) -> None:
        """The optimizer has changed the weights. Not called after a skip or an overflow."""

    def on_step_end(self, run: Run) -> None:
        """The step is complete, applied or not, and the scheduler has moved on."""

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        """An earlier step's metrics have arrived, the same on every rank."""

    def on_rollback(self, run: Run) -> None:
        """The ranks have agreed to roll back. A callback that keeps snapshots restores one."""

    def on_save(self, run: Run) -> None:
        """The run is about to be saved, and all metrics so far have been delivered."""

    def on_epoch_end(self, run: Run) -> None:
        """A pass over the training data is complete."""

    def on_stage_end(self, run: Run) -> None:
        """The stage in `run.stage` ends. Its metrics have been delivered."""

    def on_close(self, run: Run) -> None:
        """Remove what `on_start` installed. Always called, maybe twice; see `run.error`."""

    def state_dict(self) -> dict[str, Any]:
        """What must survive a resume, as JSON values. Schedules in fields are saved for you."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    # For the built-in callbacks, and no part of the public interface.

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            """What `isinstance` falls back on: all that some trainers ask of a foreign object."""
            refuse_if_a_trainer_asks(type(self), sys._getframe(1))
            return type(self)

    def _needs(self) -> tuple[Capability, ...]:
        """Where that depends on the arguments."""
        return self.needs

    def _before_start(self, ranks: Ranks) -> None:
        """On all ranks, before any folder is touched. It may come twice."""

    def _on_phase(self, run: Run, phase: Phase) -> None:
        """A phase begins, or an evaluation goes on with another batch."""

    def _on_apply(self, run: Run) -> None:
        """This update will be applied: nobody skips it, and nothing has overflowed."""

    def _on_finish(self, run: Run) -> None:
        """On all ranks, after the last save and before any `on_close`, if the run ends well."""

    def _on_mark(self, run: Run, name: str, topic: str | None) -> None:
        """Something without a duration has happened, about a `topic` other than the stage."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
ALL_HOOKS = (*HOOKS, "_on_phase", "_on_apply", "_on_finish", "_on_mark")


def by_unique_name(callbacks: Sequence[T]) -> dict[str, T]:
    """Class names, with `#2` and so on for further callbacks of one class."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return named


def overrides(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(Callback, hook)
