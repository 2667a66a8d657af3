"""Translates a loop's own calls of a DeepSpeed engine into the engine's events."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from stepwatch.backends.torch.zero.backend import ZeroBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.observing.interception import Interception
from stepwatch.hosts.common.observing.updates import Batches


class ObservedZero:
    """It has the face of `ObservedUpdates`."""

    indices = frozenset([0])

    def __init__(self, engine: Engine, backend: ZeroBackend, batches: Batches) -> None:
        self._engine, self._backend, self._batches = engine, backend, batches
        update = backend.control_updates(engine)
        assert update is not None
        self._update = update
        self._is_divided = False

    def intercept(self, interception: Interception) -> None:
        zero = self._backend.zero
        interception.method(zero.engine, "backward", self._around_backward)
        interception.method(zero.engine, "step", self._around_step)
        interception.method(zero.optimizer, "step", self._around_update)

    def stop_waiting(self) -> None:
        pass

    def _around_backward(
        self,
        backward: Callable[..., Any],
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> Any:
        engine, self._is_divided = self._engine, not scale_wrt_gas
        self._batches.before_backward(starts_over=False)
        loss = engine.adjust_loss(loss)
        engine.add_loss(loss)
        self._backend.before_backward(engine, loss)
        engine.stopwatch.enter("backward")
        result = backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)
        self._batches.after_backward()
        return result

    def _around_update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._batches.before_update(None)
        self._backend.step(
            self._engine,
            self._update,
            partial(step, *args, **kwargs),
            loss_divisor=1 if self._is_divided else self._engine.run.update.micro_batches,
            ends_epoch=self._batches.ends_epoch,
        )

    def _around_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if self._engine.applies is not None:
            self._batches.after_update(None)
        return result
