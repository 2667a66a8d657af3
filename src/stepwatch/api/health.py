"""What guards judge a step by, and what they tell each other and the checkpoints."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Vitals(NamedTuple):
    """One step as plain numbers, the same on every rank. `None` is unknown."""

    loss: float | None
    grad_norm: float | None
    """Before clipping. Where ranks differ, the worst."""
    losses: tuple[float | None, ...]
    """Each rank's own."""
    grad_norms: tuple[float | None, ...]
    """Of the gradients as each rank has them after the reduction, so normally all alike."""
    held_back: tuple[float, ...]
    """On each rank, how many optimizers a loss scaler will not step if the norm is not finite."""


def is_nonfinite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)


class Health:
    """Guards keep this the same on every rank."""

    def __init__(self) -> None:
        self.is_followed = False
        """Whether steps get their `Vitals`, and a skipped one its running statistics back."""
        self.can_roll_back = False
        self.rollback_reason = ""
        self.loss_level: float | None = None
        """The median of the latest losses."""
        self.needless_rollbacks = 0
        """Those after which the restored weights did no better, so that the data was the cause."""
        self.after_rollback: list[Callable[[float | None], None]] = []
        """Told the `loss_level` that the restored weights had."""
        self.before_jump: list[Callable[[], None]] = []
        self._doubts: dict[int, int] = {}

    def doubt(self, guard: object, since: int | None) -> None:
        """The first step of the trouble that `guard` sees now, or `None` if it sees none."""
        if since is None:
            self._doubts.pop(id(guard), None)
        else:
            self._doubts[id(guard)] = since

    @property
    def doubted_since(self) -> int | None:
        return min(self._doubts.values(), default=None)

    def expect_jump(self) -> None:
        """The model or the loss is being changed on purpose, so what was usual no longer is."""
        for listener in self.before_jump:
            listener()

    def rolled_back(self, level_then: float | None) -> None:
        self._doubts.clear()
        for listener in self.after_rollback:
            listener(level_then)
