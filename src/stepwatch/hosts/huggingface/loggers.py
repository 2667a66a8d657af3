"""Brings our metrics to `report_to` and to the log history."""

import copy
from collections.abc import Callable
from typing import Any

from stepwatch.core.engine import Engine
from stepwatch.hosts.trainer.relay import Relay

# These print, and what the trainer prints should stay as it is.
_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}


def prints(callback: Any) -> bool:
    return any(cls.__name__ in _PRINTERS for cls in type(callback).__mro__)


class Loggers:
    """Calls each callback's `on_log` itself.

    `Trainer.log` would use the current step, add a history entry, and cancel the trainer's own log.
    """

    def __init__(self, trainer: Any, engine: Engine, *, enabled: bool) -> None:
        self._trainer = trainer
        self._engine = engine
        self.relay = Relay(engine, self._send if enabled else None)

    def around_log(
        self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        ours = self.relay.flush()
        state = self._trainer.state
        entries = len(state.log_history)
        is_training_log = "loss" in logs
        result = log(logs, *args, **kwargs)
        if is_training_log and len(state.log_history) > entries:
            per_parameter = self._engine.metrics.buffer.vector_groups
            for key, value in ours.items():
                if key.partition("/")[0] not in per_parameter:
                    state.log_history[entries].setdefault(key, value)
        return result

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        trainer = self._trainer
        handler = copy.copy(trainer.callback_handler)
        state = copy.copy(trainer.state)
        state.global_step = step
        for callback in trainer.callback_handler.callbacks:
            if prints(callback):
                continue
            handler.callbacks = [callback]
            try:
                handler.on_log(trainer.args, state, copy.copy(trainer.control), dict(metrics))
            except Exception as error:
                self.relay.report(error)
