"""The base of the pruning modifiers: masks that survive updates, resumes and rollbacks."""

import dataclasses
import re
from typing import Any

from stepwatch.api.run import Run
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import PRUNABLE, Targets, class_names
from stepwatch.utils.errors import ConfigError

_REPARAMETRIZED = re.compile(r"(^|\.)(parametrizations\.|weight_[gv]$)")
_NEGLIGIBLE = 0.05
"""Masks are reapplied to averaged weights if masked entries have at most this share of the norm."""


class Pruning(Modifier):
    targets: Targets = dataclasses.field(default=PRUNABLE, kw_only=True)
    """What to prune: one or more module or parameter names, classes, class names or `re:` patterns.
    A module includes everything inside it. The default selects the linear, convolutional and
    attention layers."""

    def on_initialize(self, run: Run) -> None:
        from stepwatch.compression.pruning.masks import Masks

        weights = self.weights(run)
        if derived := [name for name in weights if _REPARAMETRIZED.search(name)]:
            raise ConfigError(
                f"{derived[0]} belongs to a parametrization such as weight_norm, so pruning it "
                "can give NaN. Remove the parametrization, or add the layer to ignore."
            )
        is_adapted = any("PeftModel" in class_names(each) for each in run.model.modules())
        if is_adapted and not all(each.requires_grad for each in weights.values()):
            run.warn(
                f"{type(self).__name__} prunes frozen weights, which PEFT does not save with the "
                "adapters. Save the base model too. Merging the adapters will undo the pruning."
            )
        self._masks: Masks = Masks(run, weights)

    def on_gradients(self, run: Run) -> None:
        self._masks.zero_gradients()

    def on_after_optimizer(self, run: Run) -> None:
        self._masks.zero_weights()  # Momentum moves a weight that has no gradient.

    def on_restore(self, run: Run, is_on: bool) -> None:
        if mismatched := self._masks.restore(self._restored):
            self._on_mask_mismatch(run, mismatched[0])

    def on_finalize(self, run: Run) -> None:
        """The trainer may have replaced the weights with an average or an earlier checkpoint."""
        share = self._masks.norm_share_of_pruned()
        if share and share <= _NEGLIGIBLE:
            self._masks.zero_weights()
            run.warn("the weights were replaced after training, so the masks were applied again")
        elif share:
            run.warn(
                "the model is NOT pruned: other weights, such as an average or the best "
                f"checkpoint, were loaded at the end, and {share:.0%} of their norm is at pruned "
                "positions. The last checkpoint has the pruned weights."
            )

    def on_close(self, run: Run) -> None:
        vars(self).pop("_masks", None)

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state["masks"]

    def on_save(self, run: Run) -> None:
        self._masks.gather_state()

    def _on_mask_mismatch(self, run: Run, name: str) -> None:
        run.warn(
            f"{name} does not match the mask that {type(self).__name__} saved, so the mask is "
            "rebuilt. Load the model's weights before the run starts."
        )
