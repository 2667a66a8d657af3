"""The learning rates of torch optimizers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stepwatch.utils.errors import ConfigError


class TorchLearningRates:
    """Reads the learning rates, and applies a factor to them only during the optimizer's step.

    Most schedulers compute the next learning rate from the current one, and would compound it.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._factor = 1.0
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    def current(self) -> list[Any]:
        rates = [group.get("lr") for group in self._groups()]
        if self._factor == 1 or self._scheduled:
            return rates
        return [None if rate is None else rate * self._factor for rate in rates]

    def self_computed(self) -> dict[int, Any]:
        found = {}
        owned = ((each, group) for each in self._optimizers for group in each.param_groups)
        for index, (optimizer, group) in enumerate(owned):
            if "scheduled_lr" in group:  # Schedule-free, which has its own warm-up.
                found[index] = group["scheduled_lr"]
            elif "d" in group or group.get("relative_step") or group.get("line_search_fn"):
                found[index] = None  # Prodigy and D-Adaptation, Hugging Face's Adafactor, LBFGS.
            elif isinstance(optimizer, torch.optim.Adafactor):
                step = optimizer.state.get(group["params"][0], {}).get("step")
                found[index] = step and min(group["lr"] * self._factor, float(step) ** -0.5)
        return found

    def scale(self, factor: float) -> None:
        if not 0 <= factor < math.inf:
            raise ConfigError(f"a learning rate factor must be finite and 0 or more, got {factor}")
        self._factor = factor

    def apply_factor(self) -> None:
        if self._factor != 1 and not self._scheduled:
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
