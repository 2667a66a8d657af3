"""Translates the batches of one `Trainer.fit()` into the engine's events."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from composer import Event, TimeUnit
from composer.algorithms import GradientClipping
from composer.core import Precision, TrainerMode
from composer.utils import ensure_tuple

from stepwatch.api.clock import Clock
from stepwatch.api.host import Ranks
from stepwatch.api.metrics import is_number, trainers_key
from stepwatch.backends.torch import precision
from stepwatch.backends.torch.backend import TorchParts
from stepwatch.engine.collectives import gather_now
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.relay import Relay
from stepwatch.hosts.composer import internals
from stepwatch.hosts.composer.events import Events
from stepwatch.utils.patches import Patches

_END = object()


class Steps:
    """A batch of Composer's is one update. It may be tried again, in smaller micro-batches."""

    def __init__(
        self, trainer: Any, engine: Engine, parts: TorchParts, events: Events, patches: Patches
    ) -> None:
        self.iterate: Callable[[Any], Iterator[Any]] = iter
        """Begins a pass over the training data."""
        self._trainer = trainer
        self._state = state = trainer.state
        self._data = internals.train_data(trainer)
        self._engine = engine
        self._parts = parts
        self._sees_updates = "updates" not in engine.run.host.lacks
        self._in_epoch = False
        self._most_microbatches = 1
        self._applies: bool | None = None
        """The decision on this batch, once it is made."""

        parts.precision.when_switched_off(lambda: patches.set(state, "precision", Precision.FP32))
        patches.wrap(trainer, internals.BATCHES, self._around_batches)
        patches.wrap(trainer, internals.TRAIN_BATCH, self._around_batch)
        events.before(Event.BATCH_START, self._start_step)
        events.after(Event.BATCH_END, engine.end_step)
        events.before(Event.EPOCH_END, lambda: engine.stopwatch.enter("idle"))
        # After the epoch's evaluation, as in every host.
        events.before(Event.EPOCH_CHECKPOINT, self._end_epoch)
        if not self._sees_updates:
            return
        patches.wrap(trainer, internals.MICROBATCHES, self._around_attempt)
        patches.wrap(trainer, internals.MICROBATCH, self._around_microbatch)
        events.after(Event.BEFORE_BACKWARD, self._before_backward)
        passes = [*trainer.engine.algorithm_passes, self._before_algorithms]
        patches.set(trainer.engine, "algorithm_passes", passes)
        events.after(Event.AFTER_TRAIN_BATCH, self._before_optimizer)
        for algorithm in filter(_clips_by_norm, state.algorithms):
            patches.wrap(algorithm, "apply", self._around_clip)

    def _around_batches(self, batches: Callable[[Any], Iterator[Any]], mode: Any) -> Iterator[Any]:
        if mode == TrainerMode.TRAIN:
            internals.iterate_once_with(self._state, lambda each: self._timed(self.iterate(each)))
        return batches(mode)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Inside Composer's collective, which would make one rank's wait that of all."""
        while (batch := self._engine.fetch(batches, _END)) is not _END:
            yield batch

    def _start_step(self) -> None:
        engine, self._applies = self._engine, None
        set_totals(engine.clock, self._state, self._data, engine.run.host.ranks)
        self._place_clock(self._most_microbatches)
        if not self._in_epoch:
            # Not at `EPOCH_START`, which a run resumed mid-epoch does not get.
            self._in_epoch = True
            engine.start_epoch()

    def _end_epoch(self) -> None:
        if self._in_epoch or self._engine.clock.epoch < int(self._state.timestamp.epoch):
            self._in_epoch = False
            self._engine.end_epoch()

    def _place_clock(self, microbatches: int) -> None:
        """The clock counts micro-batches. A batch with fewer begins further into its share."""
        clock, now, length = self._engine.clock, self._state.timestamp, self._state.dataloader_len
        most = self._most_microbatches = max(self._most_microbatches, microbatches)
        index = now.batch_in_epoch.value
        clock.epoch, clock.batch_in_epoch = now.epoch.value, (index + 1) * most - microbatches
        clock.batches_per_epoch = None if length is None else length.value * most
        self._ends_epoch = length is not None and index + 1 == length.value

    def _around_batch(self, train: Callable[..., Mapping[str, Any]], *args: Any) -> Any:
        engine = self._engine
        if self._sees_updates:
            losses = train(*args)
            self._parts.learning_rates.remove_factor()
            engine.updated()
            return losses
        engine.start_batch(self._state.batch)
        losses = train(*args)
        engine.add_loss(losses["loss/train/total"])
        engine.end_batch()
        engine.gradients_ready(ends_epoch=self._ends_epoch)
        return losses

    def _around_attempt(
        self, train: Callable[..., Any], microbatches: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        """An attempt after the gradients were ready has the same ones, and goes uncounted."""
        self._parts.learning_rates.remove_factor()
        if self._applies is None:
            self._engine.forget_batches()
            self._place_clock(len(microbatches))
            self._share = 0.0
        return train(microbatches, *args, **kwargs)

    def _around_microbatch(
        self, train: Callable[..., Mapping[str, Any]], scales: bool, mean_size: float, is_last: bool
    ) -> Any:
        engine, batch = self._engine, self._state.batch
        if self._applies is not None:
            return train(scales, mean_size, is_last)
        engine.start_batch(batch)
        if engine.run.update.micro_batches == 1:
            engine.mark("zero_grad")
        if engine.run.world_size > 1:
            self._share += self._size_of(batch) / mean_size
            engine.run.update.local_weight = self._share or 1.0
        losses = train(scales, mean_size, is_last)
        engine.add_loss(losses["total"])
        engine.end_batch()
        return losses

    def _size_of(self, batch: Any) -> Any:
        if self._trainer.accumulate_train_batch_on_tokens:
            return self._data.get_num_tokens_in_batch(batch, token_type="loss_generating")
        return self._data.get_num_samples_in_batch(batch)

    def _before_backward(self) -> None:
        if self._engine.hooks.listens("on_loss"):
            losses = _named(self._state.loss)
            total = losses["total"] if "total" in losses else sum(v.mean() for v in losses.values())
            if (adjusted := self._engine.adjust_loss(total)) is not total:
                # A copy, since Composer weights the total in place.
                self._state.loss = {**losses, "total": adjusted.clone()}
        self._engine.stopwatch.enter("backward")

    def _before_algorithms(self, algorithms: Sequence[Any], event: Event) -> Sequence[Any]:
        """The gradients are unscaled by now, and only an algorithm would clip them."""
        if event is Event.AFTER_TRAIN_BATCH and self._applies is None:
            statistics = self._parts.statistics
            only_clips = len(algorithms) == 1 and _clips_by_norm(algorithms[0])
            statistics.host_takes_norm = only_clips
            statistics.clip_norm = math.inf if not algorithms else None
            if only_clips:
                statistics.clip_norm = algorithms[0].clipping_threshold
            self._applies = self._engine.gradients_ready(ends_epoch=self._ends_epoch)
        return algorithms

    def _around_clip(self, apply: Callable[..., Any], event: Event, *args: Any) -> Any:
        statistics, vitals = self._parts.statistics, self._engine.run.update.vitals
        can_share = statistics.host_takes_norm and self._parts.parameters.are_the_models
        limit = statistics.clip_norm if can_share and event is Event.AFTER_TRAIN_BATCH else None
        if limit is None or not statistics.clip_by_shared_norm(limit, vitals):
            return apply(event, *args)
        return None

    def _before_optimizer(self) -> None:
        if not self._applies:
            spares_scale = self._engine.run.update.spares_loss_scale
            loss_scaler = self._state.scaler if self._parts.precision.scales_loss else None
            for optimizer in self._state.optimizers:
                precision.drop_gradients(loss_scaler, optimizer, spares_scale=spares_scale)
        self._parts.learning_rates.apply_factor()


def _clips_by_norm(algorithm: Any) -> bool:
    return type(algorithm) is GradientClipping and algorithm.clipping_type == "norm"


def _named(loss: Any) -> dict[str, Any]:
    """Under the names that Composer logs."""
    if isinstance(loss, dict):
        return loss
    parts = ensure_tuple(loss)
    if len(parts) == 1:
        return {"total": parts[0].mean()}
    return {f"loss{index}": each for index, each in enumerate(parts)}


def is_after_last_batch(state: Any) -> bool:
    """Never in an epoch of unknown length."""
    length = state.dataloader_len
    return length is not None and length.value == state.timestamp.batch_in_epoch.value


def set_totals(clock: Clock, state: Any, data: Any, ranks: Ranks) -> None:
    """On all ranks, once a batch is loaded. Samples and tokens become steps at the rate so far."""
    unit, total = state.max_duration.unit, state.max_duration.value
    if unit is TimeUnit.EPOCH:
        clock.total_epochs = total
        return
    if unit is TimeUnit.BATCH:
        clock.total_steps = clock.step + total - state.timestamp.batch.value
        return
    done = state.timestamp.get(unit).value
    if done:
        per_step = done / int(state.timestamp.batch)
    else:
        is_samples = unit == TimeUnit.SAMPLE
        count = data.get_num_samples_in_batch if is_samples else data.get_num_tokens_in_batch
        per_step = sum(gather_now(ranks, count(state.batch)).values())
    if per_step:
        clock.total_steps = clock.step + math.ceil((total - done) / per_step)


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
