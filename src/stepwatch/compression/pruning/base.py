"""What the pruning modifiers share: masks that hold through updates, resumes and rollbacks."""

import dataclasses
from typing import TYPE_CHECKING, Any

from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import PRUNABLE, Targets
from stepwatch.core.run import Run

if TYPE_CHECKING:
    pass


class Pruning(Modifier):
    targets: Targets = dataclasses.field(default=PRUNABLE, kw_only=True)
    """Names, classes or `re:` patterns; by default the linear and convolutional layers."""

    def on_initialize(self, run: Run) -> None:
        from stepwatch.compression.pruning.masks import Masks

        self._masks: Masks = Masks(run, self.weights(run))

    def on_gradients(self, run: Run) -> None:
        self._masks.zero_gradients()

    def on_after_optimizer(self, run: Run) -> None:
        self._masks.zero_weights()  # Momentum moves a weight that has no gradient.

    def on_restore(self, run: Run, is_on: bool) -> None:
        if strangers := self._masks.restore(self._restored):
            self._lose_masks(run, strangers[0])

    def on_close(self, run: Run) -> None:
        vars(self).pop("_masks", None)

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state["masks"]

    def _on_save(self, run: Run) -> None:
        self._masks.agree_on_state()

    def _lose_masks(self, run: Run, name: str) -> None:
        run.warn(
            f"{name} is not the weight that {type(self).__name__}'s mask was saved with, so the "
            "mask is made anew. Load the model's weights before the run starts."
        )
