"""Reads the learning rates of a MindSpore optimizer."""

from typing import Any

from stepwatch.utils.errors import UnsupportedError


class MindSporeLearningRates:
    """Read before the step, which moves a schedule on."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._rates: list[Any] = []

    def read(self) -> None:
        optimizer = self._optimizer
        if hasattr(optimizer, "param_groups"):
            rates = [group["lr"] for group in optimizer.param_groups]
        elif optimizer.is_group_lr:
            # It keeps a rate for each parameter, and no groups. Those of one group are one object.
            by_group = dict(zip(map(id, optimizer.group_lr), optimizer.get_lr(), strict=True))
            rates = list(by_group.values())
        else:
            rates = [optimizer.get_lr()]
        self._rates = [each + 0 for each in rates]  # A scheduler may write to the parameter.

    def current(self) -> list[Any]:
        return self._rates

    def scale(self, factor: float) -> None:
        raise UnsupportedError("MindSpore's optimizers take their learning rate inside the step")
