"""Finds tensors that a `Trainer` subclass keeps for several steps, as GRPO does its rollouts.

No checkpoint has them, and after a preemption no repeated step would show that they are lost.
"""

import math
from typing import Any

from torch import Tensor


class BufferedTensors:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._held = self._with_tensors()
        self._ages: dict[str, int] = {}
        """Of each attribute that training has assigned, the steps that its value has served."""
        self._lifetimes: dict[str, int] = {}

    def step_ends(self) -> None:
        before, self._held = self._held, self._with_tensors()
        for name, value in self._held.items():
            if value is not before.get(name):
                if name in self._ages:
                    self._lifetimes[name] = self._ages[name]
                self._ages[name] = 1
            elif name in self._ages:
                self._ages[name] += 1

    @property
    def in_use(self) -> list[str]:
        """The attributes that the next step will probably read before it replaces them."""
        return [n for n, age in self._ages.items() if age < self._lifetimes.get(n, math.inf)]

    def _with_tensors(self) -> dict[str, Any]:
        own = vars(self._trainer).items()
        return {name: value for name, value in own if _is_batches(value)}


def _is_batches(value: Any) -> bool:
    """Whether it is a batch, or a list of batches."""
    first = value[0] if type(value) is list and value else value
    return type(first) is dict and any(isinstance(v, Tensor) for v in first.values())
