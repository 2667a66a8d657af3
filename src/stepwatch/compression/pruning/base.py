"""What the pruning modifiers share: masks that hold through updates, resumes and rollbacks."""

import dataclasses
import re
from typing import Any

from stepwatch.api.run import Run
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import PRUNABLE, Targets, class_names
from stepwatch.utils.errors import ConfigError

_REPARAMETRIZED = re.compile(r"(^|\.)(parametrizations\.|weight_[gv]$)")
_NEGLIGIBLE = 0.05
"""What may be left of pruned weights in an average, as a share of the norm, to be zeroed again."""


class Pruning(Modifier):
    targets: Targets = dataclasses.field(default=PRUNABLE, kw_only=True)
    """Names, classes or `re:` patterns; by default the linear and convolutional layers."""

    def on_initialize(self, run: Run) -> None:
        from stepwatch.compression.pruning.masks import Masks

        weights = self.weights(run)
        if derived := [name for name in weights if _REPARAMETRIZED.search(name)]:
            raise ConfigError(
                f"{derived[0]} is not the weight that its layer computes with, and pruning it can "
                "give NaN. Remove the layer's parametrization, or name it under ignore."
            )
        is_adapted = any("PeftModel" in class_names(each) for each in run.model.modules())
        if is_adapted and not all(each.requires_grad for each in weights.values()):
            run.warn(
                f"{type(self).__name__} prunes frozen weights, which PEFT does not save with the "
                "adapters. Save the base model too; merging the adapters fills the zeros in."
            )
        self._masks: Masks = Masks(run, weights)

    def on_gradients(self, run: Run) -> None:
        self._masks.zero_gradients()

    def on_after_optimizer(self, run: Run) -> None:
        self._masks.zero_weights()  # Momentum moves a weight that has no gradient.

    def on_restore(self, run: Run, is_on: bool) -> None:
        if strangers := self._masks.restore(self._restored):
            self._lose_masks(run, strangers[0])

    def on_finalize(self, run: Run) -> None:
        """An average or an earlier checkpoint may have taken the place of the trained weights."""
        share = self._masks.norm_share_of_pruned()
        if share and share <= _NEGLIGIBLE:
            self._masks.zero_weights()
            run.warn("the final weights are not the trained ones, so the masks were applied again")
        elif share:
            run.warn(
                "the model is NOT pruned: other weights, such as an average or the best "
                f"checkpoint, were loaded at the end, with {share:.0%} of their norm where the "
                "masks have zeros. The last checkpoint has the pruned weights."
            )

    def on_close(self, run: Run) -> None:
        vars(self).pop("_masks", None)

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state["masks"]

    def on_save(self, run: Run) -> None:
        self._masks.agree_on_state()

    def _lose_masks(self, run: Run, name: str) -> None:
        run.warn(
            f"{name} is not the weight that {type(self).__name__}'s mask was saved with, so the "
            "mask is made anew. Load the model's weights before the run starts."
        )
