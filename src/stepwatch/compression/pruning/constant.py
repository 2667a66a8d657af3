"""`ConstantPruningModifier`."""

from stepwatch.api.run import Run
from stepwatch.compression.pruning.base import Pruning

_ZERO = 1e-8


class ConstantPruningModifier(Pruning):
    """Keeps the weights that are zero at `start` at zero until `end`.

    Use it to fine-tune a model that is already pruned.
    """

    def on_start(self, run: Run) -> None:
        self._masks.mask_zeros(_ZERO)
        if not self._masks.pruned_count:
            run.warn("ConstantPruningModifier has no effect: its targets contain no zeros")

    def on_end(self, run: Run) -> None:
        self._masks.clear()
