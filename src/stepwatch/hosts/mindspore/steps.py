"""Translates MindSpore's training hooks into the engine's events."""

from collections.abc import Iterator
from typing import Any

from stepwatch.backends.mindspore.learning_rates import MindSporeLearningRates
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.engine.engine import Engine
from stepwatch.hosts.mindspore import support

_END = object()


class TimedBatches:
    """Times each fetch. Like MindSpore's own iterator, it can be iterated once per epoch."""

    def __init__(self, batches: Any, engine: Engine) -> None:
        self._batches = batches
        self._engine = engine

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._batches)
        # MindSpore looks for a stop only after a step.
        while not self._engine.should_stop:
            if (batch := self._engine.fetch(batches, _END)) is _END:
                return
            yield batch


class Steps:
    """MindSpore reports a step only when it is over, so gradients are measured after the update."""

    def __init__(
        self, engine: Engine, manager: CheckpointManager | None, columns: list[str]
    ) -> None:
        self._columns = columns
        self._engine = engine
        self._manager = manager
        self._in_epoch = self._ends_epoch = False
        self._counts_batches = not support.is_model_parallel()

    def start(self, run_context: Any) -> None:
        self._context = run_context
        self._engine.start_stage("train")
        self._forward_stop()

    def start_step(self, batch: Any) -> None:
        engine, rates = self._engine, self._engine.run.host.learning_rates
        if not self._in_epoch:
            self._in_epoch = True
            engine.start_epoch()
        self._ends_epoch = engine.clock.batch_in_epoch + 1 == engine.clock.batches_per_epoch
        # Under model parallelism, we cannot tell which ranks see the same samples.
        engine.start_batch(
            dict(zip(self._columns, batch, strict=True)) if self._counts_batches else None
        )
        if isinstance(rates, MindSporeLearningRates):
            rates.read()

    def end_step(self, outputs: Any) -> None:
        engine = self._engine
        loss = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
        if engine.run.host.arrays.is_array(loss):
            engine.add_loss(loss if loss.size == 1 else loss.mean())
        engine.end_batch()
        engine.gradients_ready(ends_epoch=self._ends_epoch)
        engine.end_step()
        # An epoch's last step is saved after its evaluation.
        if not self._ends_epoch or engine.is_preempted:
            self._save_point()

    def end_epoch(self) -> None:
        """MindSpore also calls this after a stop."""
        engine, has_begun, self._in_epoch = self._engine, self._in_epoch, False
        engine.stopwatch.enter("idle")
        if has_begun and (self._ends_epoch or not self._context.get_stop_requested()):
            engine.end_epoch()
        self._save_point()

    def _save_point(self) -> None:
        clock = self._engine.clock
        if self._manager:
            is_final = clock.epoch == clock.total_epochs or self._context.get_stop_requested()
            self._manager.save_point(final=is_final)
        self._forward_stop()

    def _forward_stop(self) -> None:
        if self._engine.should_stop:
            self._context.request_stop()
