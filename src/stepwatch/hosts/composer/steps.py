"""Translates Composer's training and evaluation events into the engine's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from composer import Event, TimeUnit
from composer.algorithms import GradientClipping
from composer.core import Precision, TrainerMode
from composer.utils import ensure_tuple

from stepwatch.api.metrics import is_number, trainers_key
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.relay import Relay
from stepwatch.hosts.composer import internals
from stepwatch.utils.patches import Patches

_END = object()


class Events:
    """Runs actions before or after everything that Composer does at an event.

    A callback would not do: it runs after the algorithms, which clip, and among the other
    callbacks.
    """

    def __init__(self, trainer: Any, patches: Patches) -> None:
        # Keyed by `id`, because hashing and comparing an `Event` is slow.
        self._before: dict[int, list[Callable[[], object]]] = defaultdict(list)
        self._after: dict[int, list[Callable[[], object]]] = defaultdict(list)
        patches.wrap(trainer.engine, "run_event", self._around)

    def before(self, event: Event, action: Callable[[], object]) -> None:
        self._before[id(event)].append(action)

    def after(self, event: Event, action: Callable[[], object]) -> None:
        self._after[id(event)].append(action)

    def _around(self, run_event: Callable[[Any], Any], event: Any) -> Any:
        for action in self._before.get(id(event), ()):
            action()
        traces = run_event(event)
        for action in self._after.get(id(event), ()):
            action()
        return traces


class Steps:
    """A Composer batch is one update. Composer may retry it with smaller micro-batches."""

    def __init__(
        self, trainer: Any, engine: Engine, backend: TorchBackend, events: Events, patches: Patches
    ) -> None:
        self.iterate: Callable[[Any], Iterator[Any]] = iter
        """The function that begins a pass over the training data."""
        self._trainer = trainer
        self._state = state = trainer.state
        self._data = internals.train_data(trainer)
        self._engine = engine
        self._backend = backend
        self._update = update = backend.control_updates(engine)
        self._in_epoch = self._only_clips = False
        self._most_microbatches = 1

        backend.precision.when_switched_off(lambda: patches.set(state, "precision", Precision.FP32))
        patches.wrap(trainer, internals.BATCHES, self._around_batches)
        patches.wrap(trainer, internals.TRAIN_BATCH, self._around_batch)
        events.before(Event.BATCH_START, self._start_step)
        events.after(Event.BATCH_END, engine.end_step)
        events.before(Event.EPOCH_END, lambda: engine.stopwatch.enter("idle"))
        # End the epoch after its evaluation, as in every trainer.
        events.before(Event.EPOCH_CHECKPOINT, self._end_epoch)
        if update is None:
            return
        patches.wrap(trainer, internals.MICROBATCHES, partial(self._around_attempt, update))
        patches.wrap(trainer, internals.MICROBATCH, self._around_microbatch)
        events.after(Event.BEFORE_BACKWARD, self._before_backward)
        passes = [*trainer.engine.algorithm_passes, partial(self._before_algorithms, update)]
        patches.set(trainer.engine, "algorithm_passes", passes)
        events.after(Event.AFTER_TRAIN_BATCH, update.before_optimizer)
        for algorithm in filter(_clips_by_norm, state.algorithms):
            patches.wrap(algorithm, "apply", partial(self._around_clip, update, algorithm))

    def _around_batches(self, batches: Callable[[Any], Iterator[Any]], mode: Any) -> Iterator[Any]:
        if mode == TrainerMode.TRAIN:
            internals.iterate_once_with(self._state, lambda each: self._timed(self.iterate(each)))
        return batches(mode)

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Time only the loader. With Composer's collective included, every rank would look slow."""
        while (batch := self._engine.fetch(batches, _END)) is not _END:
            yield batch

    def _start_step(self) -> None:
        engine = self._engine
        set_totals(engine, self._state, self._data)
        self._seek_clock(self._most_microbatches)
        self._backend.samples.split_from = self._state.timestamp.batch_in_epoch.value
        if not self._in_epoch:
            # Not at `EPOCH_START`, which a run resumed mid-epoch does not get.
            self._in_epoch = True
            engine.start_epoch()

    def _end_epoch(self) -> None:
        if self._in_epoch or self._engine.clock.epoch < int(self._state.timestamp.epoch):
            self._in_epoch = False
            self._engine.end_epoch()

    def _seek_clock(self, microbatches: int) -> None:
        """Set the clock's position in the epoch, which it counts in micro-batches.

        Each batch gets as many positions as the most micro-batches seen so far. A batch with fewer
        starts later, so that it still ends on its last position.
        """
        engine, now, length = self._engine, self._state.timestamp, self._state.dataloader_len
        most = self._most_microbatches = max(self._most_microbatches, microbatches)
        index = now.batch_in_epoch.value
        engine.seek(epoch=now.epoch.value, batch_in_epoch=(index + 1) * most - microbatches)
        engine.set_epoch_length(None if length is None else length.value * most)
        self._ends_epoch = length is not None and index + 1 == length.value

    def _around_batch(self, train: Callable[..., Mapping[str, Any]], *args: Any) -> Any:
        engine = self._engine
        if self._update:
            losses = train(*args)
            self._update.after_optimizer()
            return losses
        engine.start_batch(self._state.batch)
        losses = train(*args)
        engine.add_loss(losses["loss/train/total"])
        engine.end_batch()
        engine.gradients_ready(ends_epoch=self._ends_epoch)
        return losses

    def _around_attempt(
        self,
        update: TorchUpdate,
        train: Callable[..., Any],
        microbatches: Sequence[Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Restart the step's counts on a retry, unless its gradients were already measured."""
        update.abandon_attempt()
        if self._engine.applies is None:
            self._engine.forget_batches()
            self._backend.reruns.end_step()
            self._seek_clock(len(microbatches))
            self._share = 0.0
        return train(microbatches, *args, **kwargs)

    def _around_microbatch(
        self, train: Callable[..., Mapping[str, Any]], scales: bool, mean_size: float, is_last: bool
    ) -> Any:
        engine, batch = self._engine, self._state.batch
        if engine.applies is not None:
            return train(scales, mean_size, is_last)
        engine.start_batch(batch)
        self._backend.reruns.keep(batch, partial(train, scales, mean_size, is_last))
        if engine.run.update.micro_batches == 1:
            engine.mark("zero_grad")
        if engine.run.world_size > 1:
            self._share += self._size_of(batch) / mean_size
            engine.weigh_loss(self._share or 1.0)
        losses = train(scales, mean_size, is_last)
        engine.add_loss(losses["total"])
        engine.end_batch()
        return losses

    def _train_again(self, batch: Any, train: Callable[[], Mapping[str, Any]]) -> None:
        state, engine = self._state, self._engine
        whole, metrics = state.batch, state.train_metrics
        state.batch, state.train_metrics = batch, None
        engine.start_batch(batch)
        try:
            engine.add_loss(train()["total"])
        finally:
            state.batch, state.train_metrics = whole, metrics
        engine.end_batch()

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
        loss = self._state.loss
        first = loss.get("total", next(iter(loss.values()))) if isinstance(loss, dict) else loss
        self._backend.before_backward(self._engine, ensure_tuple(first)[0])
        self._engine.stopwatch.enter("backward")

    def _before_algorithms(
        self, update: TorchUpdate, algorithms: Sequence[Any], event: Event
    ) -> Sequence[Any]:
        """Prepare the update. The gradients are unscaled by now, and only algorithms clip them."""
        if event is Event.AFTER_TRAIN_BATCH:
            self._only_clips = len(algorithms) == 1 and _clips_by_norm(algorithms[0])
            limit = None if algorithms else math.inf
            update.prepare(
                clip_norm=algorithms[0].clipping_threshold if self._only_clips else limit,
                shares_norm=self._only_clips and self._backend.parameters.are_the_models,
                ends_epoch=self._ends_epoch,
                train_again=self._train_again,
                may_be_late=False,  # Composer reads the loss in every step.
            )
        return algorithms

    def _around_clip(
        self,
        update: TorchUpdate,
        algorithm: Any,
        apply: Callable[..., Any],
        event: Event,
        *args: Any,
    ) -> None:
        if event is Event.AFTER_TRAIN_BATCH and self._only_clips:
            update.clip(algorithm.clipping_threshold, partial(apply, event, *args))
        else:
            apply(event, *args)


def _clips_by_norm(algorithm: Any) -> bool:
    return type(algorithm) is GradientClipping and algorithm.clipping_type == "norm"


def _named(loss: Any) -> dict[str, Any]:
    """Return the parts of a loss, under the names that Composer logs."""
    if isinstance(loss, dict):
        return loss
    parts = ensure_tuple(loss)
    if len(parts) == 1:
        return {"total": parts[0].mean()}
    return {f"loss{index}": each for index, each in enumerate(parts)}


def is_after_last_batch(state: Any) -> bool:
    """Whether the epoch's last batch is done. Always false if the epoch's length is unknown."""
    length = state.dataloader_len
    return length is not None and length.value == state.timestamp.batch_in_epoch.value


def set_totals(engine: Engine, state: Any, data: Any) -> None:
    """Set the run's total from `max_duration`. Call it on all ranks, once a batch is loaded.

    A duration in samples or tokens is converted to steps, using the average per step so far.
    """
    step, ranks = engine.clock.step, engine.run.ranks
    unit, total = state.max_duration.unit, state.max_duration.value
    if unit is TimeUnit.EPOCH:
        engine.set_totals(steps=None, epochs=total)
        return
    if unit is TimeUnit.BATCH:
        engine.set_totals(steps=step + total - state.timestamp.batch.value, epochs=None)
        return
    done = state.timestamp.get(unit).value
    if done:
        per_step = done / int(state.timestamp.batch)
    else:
        is_samples = unit == TimeUnit.SAMPLE
        count = data.get_num_samples_in_batch if is_samples else data.get_num_tokens_in_batch
        per_step = sum(ranks.gather(count(state.batch)).values())
    if per_step:
        engine.set_totals(steps=step + math.ceil((total - done) / per_step), epochs=None)


class Evaluations:
    """Translates Composer's evaluations. All evaluators that are due together form one stage."""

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
            return  # Composer repeats the last batch's metrics at the end of an epoch.
        state = self._state
        values = state.train_metric_values if is_training else state.eval_metric_values
        scores = {
            trainers_key(name, dataloader_label): values[name]
            for name in metrics
            if is_number(values[name])
        }
        self._relay.logged_by_trainer.update(scores)
        self._engine.run.log(scores)
