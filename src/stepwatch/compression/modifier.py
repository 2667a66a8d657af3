"""The base class of every modifier."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from stepwatch.api.arrays import Array
from stepwatch.api.run import Run
from stepwatch.compression.targets import Targets, find_modules, find_weights, layers_of, matches
from stepwatch.compression.timeline import Time
from stepwatch.utils.configurable import Configurable


class Modifier(Configurable):
    """The base class of every modifier: one part of a compression recipe.

    Declare arguments as annotated class fields, and override the hooks that you need. The hooks are
    listed in the order of a run. The hooks from `on_batch_start` to `on_after_optimizer` are called
    only while the modifier is active, which is from `start` to `end`.

    Attributes:
        stays_on: If true, the modifier stays active after `end`.
    """

    stays_on: ClassVar[bool] = False

    targets: Targets = dataclasses.field(default=(), kw_only=True)
    """What to modify: one or more module or parameter names, classes, class names or `re:`
    patterns. A module includes everything inside it."""
    ignore: Targets = dataclasses.field(default=(), kw_only=True)
    """What to exclude from `targets`, in the same forms."""
    start: Time = dataclasses.field(default=0, kw_only=True)
    """How much training must be complete before the modifier starts: a number of steps, or a time
    string such as `1.5ep` or `0.8dur`."""
    end: Time | None = dataclasses.field(default=None, kw_only=True)
    """When the modifier ends, in the same form as `start`. If unset, it never ends."""
    update: Time | None = dataclasses.field(default=None, kw_only=True)
    """The time between two calls of `on_update`, as a number of steps or a time string. If unset,
    one step. Of the built-in modifiers, only magnitude pruning uses it."""

    _excluded: frozenset[int] = frozenset()

    def modules(self, run: Run) -> dict[str, Any]:
        """Return the modules that `targets` and `ignore` select, by name.

        Args:
            run: The run.
        """
        modules = self._candidates(run)
        named = {
            id(module)
            for name, module in modules.items()
            if any(matches(target, name, module) for target in self.targets)
        }
        return find_modules(
            modules, self.targets, self.ignore, accepts=lambda m: id(m) in named, what="module"
        )

    def weights(self, run: Run) -> dict[str, Any]:
        """Return the weights that `targets` and `ignore` select, by name.

        A tied weight is listed once. A parameter of fewer than two dimensions is selected only by
        its full name.

        Args:
            run: The run.
        """
        return find_weights(self._candidates(run), self.targets, self.ignore)

    def on_initialize(self, run: Run) -> None:
        """Called before training, in every launch of the run. Look up the targets here.

        Args:
            run: The run.
        """

    def on_start(self, run: Run) -> None:
        """Called between two steps, when `start` is reached. It is not repeated after a resume.

        Args:
            run: The run.
        """

    def on_update(self, run: Run, progress: float) -> None:
        """Called between two steps: at `start`, after each `update` interval, and at `end`.

        Args:
            run: The run.
            progress: Rises from 0 at `start` to 1 at `end`. It stays 0 if there is no `end`.
        """

    def on_batch_start(self, run: Run, batch: Any) -> None:
        """A training micro-batch begins.

        Args:
            run: The run.
            batch: The micro-batch, or `None` if the loop did not pass it.
        """

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        """A training micro-batch has its loss, and backward has not run yet.

        Args:
            run: The run.
            loss: The loss, including the changes of earlier modifiers.

        Returns:
            A loss to use in its place, or `None` to keep it.
        """
        return None

    def on_batch_end(self, run: Run) -> None:
        """The backward pass of a training micro-batch has run.

        Args:
            run: The run.
        """

    def on_gradients(self, run: Run) -> None:
        """The gradients are reduced, but not yet measured or clipped. Edit them here.

        Args:
            run: The run.
        """

    def on_before_optimizer(self, run: Run) -> None:
        """The update will be applied: no callback has skipped it. Clipping comes next.

        Args:
            run: The run.
        """

    def on_after_optimizer(self, run: Run) -> None:
        """The optimizer has changed the weights. Not called after a skip or an fp16 overflow.

        Args:
            run: The run.
        """

    def on_end(self, run: Run) -> None:
        """Called between two steps, when `end` is reached.

        Args:
            run: The run.
        """

    def on_restore(self, run: Run, is_on: bool) -> None:
        """A resume or a rollback has restored the weights and this modifier's state.

        Args:
            run: The run.
            is_on: Whether the modifier is active in the restored state.
        """

    def on_save(self, run: Run) -> None:
        """A checkpoint is about to call `state_dict`. Called on all ranks, so collectives are safe.

        Args:
            run: The run.
        """

    def on_finalize(self, run: Run) -> None:
        """Training has ended and is saved. Not called after an error or a preemption.

        Args:
            run: The run.
        """

    def on_close(self, run: Run) -> None:
        """Remove what the modifier installed. Always called.

        Args:
            run: The run.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state for checkpoints and rollback snapshots: JSON values or small tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state on a resume, after `on_initialize`, or on a rollback.

        Args:
            state: What `state_dict` returned.
        """

    def scheduled_times(self) -> Sequence[int | str]:
        """Return the times that this modifier uses, so that stepwatch can check their units.

        By default they are `start`, `end` and `update`. Override this to add times of your own. A
        time that the run cannot measure is then an error, instead of never being reached.
        """
        return [each for each in (self.start, self.end, self.update) if each is not None]

    def exclude_modules(self, modules: Iterable[Any]) -> None:
        """Keep `modules()` and `weights()` from ever selecting these, or anything inside them.

        Args:
            modules: Modules of the model. `Compression` passes the distillation teachers.
        """
        self._excluded = frozenset(map(id, modules))

    def config_arguments(self) -> dict[str, Any]:
        # A teacher is a model, which cannot be recorded as plain data.
        return {key: each for key, each in super().config_arguments().items() if key != "teacher"}

    def _candidates(self, run: Run) -> dict[str, Any]:
        """Return the model's modules without the excluded ones, such as an embedded teacher."""
        modules = layers_of(run).modules()
        excluded = tuple(
            f"{name}." for name, each in modules.items() if name and id(each) in self._excluded
        )
        return {name: each for name, each in modules.items() if not f"{name}.".startswith(excluded)}
