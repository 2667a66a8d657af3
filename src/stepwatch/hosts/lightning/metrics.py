"""Records what a module gives to `self.log` while it trains."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stepwatch.api.metrics import is_number, training_key
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.relay import Relay
from stepwatch.hosts.lightning import internals


class TrainingMetrics:
    """A step metric is the mean over the step's micro-batches. An epoch metric is Lightning's."""

    def __init__(self, trainer: Any, attachment: Attachment, relay: Relay) -> None:
        self._trainer = trainer
        self._engine = attachment.running
        self._relay = relay
        self._latest = internals.step_metrics(trainer)
        self._in_step: dict[str, list[Any]] = defaultdict(list)
        connector = internals.logger_connector(trainer)
        attachment.patches.wrap(connector, internals.AFTER_BATCH_HOOKS, self._after_batch)
        attachment.patches.wrap(connector, internals.AFTER_EPOCH_HOOKS, self._after_epoch)

    def collect(self) -> None:
        """Call it before a step ends too, so that a save or a stopper has the step's values."""
        before, self._latest = self._latest, internals.step_metrics(self._trainer)
        new = [k for k, value in self._latest.items() if value is not before.get(k)]
        for name in new:
            if is_number(value := self._latest[name]):
                self._in_step[name].append(value)
        means = {k: v[0] if len(v) == 1 else sum(v) / len(v) for k, v in self._in_step.items()}
        self._record({name: means[name] for name in new if name in means})

    def _after_batch(self, original: Callable[[], None]) -> None:
        self.collect()
        if not self._engine.in_step:
            self._in_step.clear()
        original()

    def _after_epoch(self, original: Callable[[], None]) -> None:
        self._record(internals.epoch_metrics(self._trainer))
        original()

    def _record(self, metrics: dict[str, Any]) -> None:
        if metrics:
            self._relay.record_trainers_metrics({training_key(k): v for k, v in metrics.items()})
