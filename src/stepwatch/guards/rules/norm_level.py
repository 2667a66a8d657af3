"""How high a run's gradient norm may go in one step."""

import math
from typing import Any

from stepwatch.guards.rules.loss_level import WARM_UP
from stepwatch.guards.rules.window import Window

_SIZE = 128
_DEVIATIONS = 5.0
_WIDE = math.log(2) / 1.28


class NormLevel:
    """Works on logarithms, since norms scatter by factors.

    Spikes stay in the window. A few move neither its median nor its spread, but a tenth of it do,
    and that is how a lasting shift becomes the new normal.
    """

    def __init__(self, min_ratio: float) -> None:
        self._min_rise = math.log(min_ratio)
        self._logs = Window(_SIZE)
        self._highest: float | None = None

    def spike_limit(self) -> tuple[float, float] | None:
        """The usual norm, and the highest that is no spike."""
        if self._highest is None:
            return None
        usual, deviation = self._logs.median, self._logs.deviation
        limit = usual + max(self._min_rise, _DEVIATIONS * deviation)
        if deviation > _WIDE:
            # Most batches are solved, and one that is not has a norm as all of them once had.
            limit = max(limit, self._highest + self._min_rise)
        return math.exp(usual), math.exp(min(limit, 700))

    def observe(self, norm: float) -> None:
        if norm <= 0:
            return
        self._logs.add(math.log(norm))
        if len(self._logs) >= WARM_UP:
            usual = self._logs.median
            self._highest = usual if self._highest is None else max(self._highest, usual)

    def state_dict(self) -> dict[str, Any]:
        return {"logs": list(self._logs.values), "highest": self._highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logs, self._highest = Window(_SIZE, state["logs"]), state["highest"]
