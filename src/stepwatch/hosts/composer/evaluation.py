"""Translates Composer's evaluations and predictions into the engine's events."""

from collections.abc import Callable, Mapping
from typing import Any

from composer import Event

from stepwatch.core.engine import Engine
from stepwatch.core.metrics.buffer import is_number
from stepwatch.core.run import trainers_key
from stepwatch.hosts.composer import internals
from stepwatch.hosts.composer.events import Events
from stepwatch.hosts.trainer.patches import Patches
from stepwatch.hosts.trainer.relay import Relay


class Evaluations:
    """All evaluators that are due together make one stage."""

    def __init__(
        self, trainer: Any, engine: Engine, relay: Relay, events: Events, patches: Patches
    ) -> None:
        self._state = state = trainer.state
        self._engine = engine
        self._relay = relay
        events.before(Event.EVAL_BEFORE_ALL, lambda: engine.start_stage("validation"))
        events.after(Event.EVAL_AFTER_ALL, engine.end_stage)
        events.after(Event.EVAL_START, self._expect_batches)
        for start, end in (
            (Event.EVAL_BATCH_START, Event.EVAL_BATCH_END),
            (Event.PREDICT_BATCH_START, Event.PREDICT_BATCH_END),
        ):
            events.before(start, lambda: engine.start_batch(state.batch))
            events.after(end, engine.end_batch)
        patches.wrap(trainer, internals.COMPUTE_METRICS, self._around_metrics)

    def _expect_batches(self) -> None:
        count = self._state.dataloader_len
        self._engine.expect_evaluation_batches(None if count is None else int(count))

    def _around_metrics(
        self, compute: Callable[..., None], dataloader_label: str, metrics: Mapping[str, Any]
    ) -> None:
        compute(dataloader_label, metrics)
        is_training = dataloader_label == "train"
        if is_training and not self._engine.in_step:
            return  # At an epoch's end, those of its last batch come again.
        state = self._state
        values = state.train_metric_values if is_training else state.eval_metric_values
        scores = {
            trainers_key(name, dataloader_label): values[name]
            for name in metrics
            if is_number(values[name])
        }
        self._relay.logged_by_trainer.update(scores)
        self._engine.run.log(scores)
