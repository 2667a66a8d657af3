"""Reads and scales the learning rates of torch optimizers."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from stepwatch.utils.errors import ConfigError


class TorchLearningRates:
    """The factor is in the groups only around the optimizer's step.

    Most schedulers compute the next rate from the current one, and would compound it.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._factor = 1.0
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    def current(self) -> list[Any]:
        rates = [group.get("lr") for group in self._groups()]
        if self._factor == 1:
            return rates
        return [None if rate is None else rate * self._factor for rate in rates]

    def scale(self, factor: float) -> None:
        if not 0 <= factor < math.inf:
            raise ConfigError(f"a learning rate factor must be finite and 0 or more, got {factor}")
        self._factor = factor

    def apply_factor(self) -> None:
        if self._factor != 1:
            for group, rate in zip(self._groups(), self.current(), strict=True):
                if rate is not None:
                    self._scheduled.append((group, group["lr"]))
                    group["lr"] = rate

    def remove_factor(self) -> None:
        while self._scheduled:
            group, rate = self._scheduled.pop()
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
