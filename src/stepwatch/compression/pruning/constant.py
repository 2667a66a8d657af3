"""`ConstantPruningModifier`."""

from stepwatch.api.run import Run
from stepwatch.compression.pruning.base import Pruning

_ZERO = 1e-8


class ConstantPruningModifier(Pruning):
    """Holds the weights that are zero at its start at zero, until its end."""

    def on_start(self, run: Run) -> None:
        self._masks.hold_zeros(_ZERO)
        if not self._masks.pruned_count:
            run.warn("ConstantPruningModifier has nothing to hold: its targets have no zeros")

    def on_end(self, run: Run) -> None:
        self._masks.clear()
