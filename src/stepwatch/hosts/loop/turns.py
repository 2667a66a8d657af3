"""Optimizers that step in turn in a plain loop, each with a loss of its own."""

from collections import Counter
from typing import Any

from torch import Tensor

from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.loop.optimizing import Optimizing
from stepwatch.hosts.loop.support import Setup


class Turns:
    """Each optimizer accumulates on its own, and gets only the gradients of its own losses."""

    def __init__(self, engine: Engine, setup: Setup, backend: TorchBackend) -> None:
        self._engine, self._setup, self._backend = engine, setup, backend
        self._optimizing = [
            Optimizing(engine, setup, backend.control_turn(engine, index))
            for index in range(len(setup.optimizers))
        ]
        self._losses: dict[int, Tensor] = {}
        self._accumulated: Counter[int] = Counter()
        self._scaled: set[int] = set()
        """Those that have stepped since the loss scale was last updated."""

    @property
    def waiting(self) -> list[int]:
        """The optimizers that have accumulated gradients."""
        return sorted(self._accumulated)

    @property
    def has_gradients(self) -> bool:
        return bool(self._losses)

    def backward(self, index: int, loss: Tensor, options: dict[str, Any]) -> None:
        if index in self._scaled:
            self.update_scale()
        held = self._engine.run.host.arrays.hold(loss)
        self._losses[index] = held + self._losses[index] if index in self._losses else held
        own = set(self._optimizing[index].update.gradients.parameters.tensors)
        # `backward(inputs=)` would do, but FSDP and reentrant checkpoints do not allow it.
        others = [(p, p.grad) for p in self._backend.parameters.tensors if p not in own]
        for parameter, _ in others:
            parameter.grad = None
        self._setup.backward(loss, options)
        for parameter, grad in others:
            parameter.grad = grad

    def is_due(self, index: int, *, ends_epoch: bool) -> bool:
        """Count one call of `step`, and return whether it is to update the weights."""
        self._accumulated[index] += 1
        return ends_epoch or self._accumulated[index] >= self._setup.accumulate

    def update(self, index: int, *, ends_epoch: bool) -> None:
        optimizing = self._optimizing[index]
        optimizing.update.begin_turn()
        if (loss := self._losses.pop(index, None)) is not None:
            self._engine.add_loss(loss)
        optimizing.decide(loss_divisor=self._accumulated.pop(index), ends_epoch=ends_epoch)
        optimizing.step()
        self._scaled.add(index)
        self._engine.end_turn()

    def update_scale(self) -> None:
        self._scaled.clear()
        self._optimizing[0].update.update_scale()
