"""Reads the learning rates of a MindSpore optimizer."""

from typing import Any

from stepwatch.utils.errors import UnsupportedError


class MindSporeLearningRates:
    """Call `read` before the step, because the step advances the schedule."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._rates: list[Any] = []

    def read(self) -> None:
        optimizer = self._optimizer
        if hasattr(optimizer, "param_groups"):
            rates = [group["lr"] for group in optimizer.param_groups]
        elif optimizer.is_group_lr:
            # There are no groups, but the parameters of one group share a learning rate object.
            by_group = dict(zip(map(id, optimizer.group_lr), optimizer.get_lr(), strict=True))
            rates = list(by_group.values())
        else:
            rates = [optimizer.get_lr()]
        self._rates = [each + 0 for each in rates]  # A scheduler may write to the parameter.

    def current(self) -> list[Any]:
        return self._rates

    def self_computed(self) -> dict[int, Any]:
        return {}

    def scale(self, factor: float) -> None:
        raise UnsupportedError("stepwatch cannot change the learning rate in MindSpore")
