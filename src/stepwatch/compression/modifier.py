"""The base class of every modifier."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from stepwatch.api.host import Array
from stepwatch.api.run import Run
from stepwatch.compression.targets import Targets, find_modules, find_weights, layers_of, matches
from stepwatch.compression.timeline import Time
from stepwatch.utils.configurable import Configurable


class Modifier(Configurable):
    """One part of a recipe. Annotated fields are its configuration.

    The hooks stand in the order of a run. Those of a step come only while it is on.
    """

    stays_on: ClassVar[bool] = False
    """Whether the hooks of a step still come after `end`."""

    targets: Targets = dataclasses.field(default=(), kw_only=True)
    """Names, classes or `re:` patterns. A module stands for all that is inside it."""
    ignore: Targets = dataclasses.field(default=(), kw_only=True)
    start: Time = dataclasses.field(default=0, kw_only=True)
    """It is on once this much training is complete."""
    end: Time | None = dataclasses.field(default=None, kw_only=True)
    update: Time | None = dataclasses.field(default=None, kw_only=True)
    """The time between two calls of `on_update`; by default one step."""

    _excluded: frozenset[int] = frozenset()

    def modules(self, run: Run) -> dict[str, Any]:
        """The modules that `targets` and `ignore` choose, by name."""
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
        """The weight matrices that they choose, by name. A tied one comes once."""
        return find_weights(self._candidates(run), self.targets, self.ignore)

    def on_initialize(self, run: Run) -> None:
        """Before training, in every start of the run. Look up the targets here."""

    def on_start(self, run: Run) -> None:
        """`start` is reached, between two updates. A resume does not repeat this."""

    def on_update(self, run: Run, progress: float) -> None:
        """At the start, each `update`, and the end; `progress` goes from 0 to 1 between them."""

    def on_batch_start(self, run: Run, batch: Any) -> None:
        """A training micro-batch begins."""

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        """Its loss, before backward. Return a loss to replace it."""
        return None

    def on_batch_end(self, run: Run) -> None:
        """Its backward has run."""

    def on_gradients(self, run: Run) -> None:
        """The place to change gradients: they are reduced, and not yet measured or clipped."""

    def on_before_optimizer(self, run: Run) -> None:
        """This update will be applied."""

    def on_after_optimizer(self, run: Run) -> None:
        """It has been."""

    def on_end(self, run: Run) -> None:
        """`end` is reached, between two updates."""

    def on_restore(self, run: Run, is_on: bool) -> None:
        """A resume or a rollback has put back the weights and this modifier's state."""

    def on_save(self, run: Run) -> None:
        """On all ranks, before a checkpoint asks for the state."""

    def on_finalize(self, run: Run) -> None:
        """Training is over and saved. Not called after an error or a preemption."""

    def on_close(self, run: Run) -> None:
        """Remove what was installed. Always called."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints and rollback snapshots must hold, as JSON values or small tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, after `on_initialize`."""

    def scheduled_times(self) -> Sequence[int | str]:
        """Return every time that this modifier acts at, to check that the run can measure them."""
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
        """The model's modules, without a teacher that is kept among them."""
        modules = layers_of(run).modules()
        spared = tuple(
            f"{name}." for name, each in modules.items() if name and id(each) in self._excluded
        )
        return {name: each for name, each in modules.items() if not f"{name}.".startswith(spared)}
