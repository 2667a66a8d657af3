"""Sends stepwatch's metrics to the `report_to` integrations and to the log history."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from stepwatch.api.metrics import training_key
from stepwatch.hosts.common.attachment import Attachment

# These callbacks print the logs. They do not get our metrics, so their output stays the same.
_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}
_MEASURED = {"loss", "grad_norm", "learning_rate", "epoch"}


def prints(callback: Any) -> bool:
    return any(cls.__name__ in _PRINTERS for cls in type(callback).__mro__)


def is_integration(callback: Any) -> bool:
    return any(
        cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__
    )


def _trainers_metrics(logs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return what was given to `Trainer.log`, without what stepwatch measures itself."""
    if "train_runtime" in logs:  # The summary of the whole run.
        return {}
    metrics = {}
    for name, value in logs.items():
        if isinstance(name, str) and name not in _MEASURED:
            is_score = name.startswith(("eval_", "test_"))
            key = f"eval/{name.removeprefix('eval_')}" if is_score else training_key(name)
            metrics[key] = value
    return metrics


class Loggers:
    """Adds our metrics to the trainer's own log calls, so a user's `on_log` runs no more often.

    Values from the steps in between go only to the integrations, in separate calls. `Trainer.log`
    is avoided because it would use the current step and cancel the trainer's own log.
    """

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer = trainer
        self._engine = attachment.running
        self.relay = attachment.feed_loggers(self._send)

    def around_on_log(
        self, on_log: Callable[..., Any], args: Any, state: Any, control: Any, logs: dict[str, Any]
    ) -> Any:
        """Wraps the callback handler's `on_log`."""
        self.relay.record_trainers_metrics(_trainers_metrics(logs))
        ours = {
            key: value
            for key, value in self.relay.take(state.global_step).items()
            if key not in logs
        }
        if not ours:
            return on_log(args, state, control, logs)
        if "loss" in logs and state.log_history:
            per_parameter = self._engine.metrics.buffer.vector_groups
            summary = {k: v for k, v in ours.items() if k.partition("/")[0] not in per_parameter}
            state.log_history[-1].update(summary)
        for callback in list(self._trainer.callback_handler.callbacks):
            logs.update({} if prints(callback) else ours)
            try:
                control = self._handler_for(callback).on_log(args, state, control, logs)
            finally:
                for key in ours:
                    logs.pop(key, None)
        return control

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        trainer = self._trainer
        state, control = copy.copy(trainer.state), copy.copy(trainer.control)
        state.global_step = step
        for callback in filter(is_integration, trainer.callback_handler.callbacks):
            try:
                self._handler_for(callback).on_log(trainer.args, state, control, dict(metrics))
            except Exception as error:
                self.relay.report(error)

    def _handler_for(self, callback: Any) -> Any:
        handler = copy.copy(self._trainer.callback_handler)
        vars(handler).pop("on_log", None)
        handler.callbacks = [callback]
        return handler
