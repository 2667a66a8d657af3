"""Saves Lightning's checkpoints through stepwatch's commit, and resumes from them exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stepwatch.api.clock import Clock
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.checkpoint.save_job import Payload
from stepwatch.hosts.common.attachment import Attachment, unused_name
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving
from stepwatch.hosts.lightning import internals
from stepwatch.utils.messages import INEXACT

_ENTRY = "lightning.ckpt"


@dataclass(kw_only=True)
class LightningState(RankState):
    epoch_metrics: dict[str, Any]
    stopped_early: bool
    is_between_epochs: bool
    owes_validation: bool
    """Whether the save interrupted a validation, which a resume must then run again."""


class Saving(TorchSaving):
    """Saves just before the next batch is fetched: after validation, and after an epoch's end.

    Lightning saves neither the RNG state nor the position in the data, and its own restart logic
    repeats or drops a batch depending on where the save was made. So on a resume this class sets
    the state of Lightning's loops itself.
    """

    def __init__(
        self,
        trainer: Any,
        attachment: Attachment,
        manager: CheckpointManager,
        resumed: LightningState | None,
        forward_stop: Callable[[], None],
    ) -> None:
        super().__init__(attachment.running, trainer.strategy.root_device)
        self._trainer = trainer
        self._attachment = attachment
        self._manager = manager
        self._resumed = resumed
        self._forward_stop = forward_stop
        patches = attachment.patches
        self._position = DataPosition([], self._engine.run.warn)
        self._is_first_fetch = self._is_between_epochs = self._has_ended = False
        self._rng_before_validation: dict[str, Any] | None = None

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches.wrap(fit_loop, internals.BEFORE_FIRST_ITER, self._around_new_loaders)
        patches.wrap(fit_loop, "on_advance_start", self._around_epoch_start)
        patches.wrap(fit_loop, "on_advance_end", self._around_epoch_end)
        patches.wrap(epoch_loop, "on_run_start", self._around_iteration_start)
        patches.wrap(epoch_loop, internals.BEFORE_FETCH, self._before_fetch)
        patches.wrap(epoch_loop, "on_advance_end", self._around_batch_end)
        patches.wrap(epoch_loop.val_loop, "run", self._around_validation)
        manager.start(self._engine, self)
        self._partial_metrics: dict[str, Any] = {}
        if resumed:
            metrics = resumed.epoch_metrics
            self._partial_metrics = metrics["partial"]
            trainer.callback_metrics.update(metrics["known"])
            if not metrics["is_whole"]:
                self._engine.run.warn(f"{INEXACT}: logged Metric objects restart mid-epoch")
            if resumed.stopped_early:
                self._engine.run.warn("early stopping has ended this run, so no step is taken")
                patches.wrap(fit_loop, "run", lambda _: None)

    def rank_state(self) -> LightningState:
        trainer = self._trainer
        return LightningState(
            run=self._attachment.running_state(trainer.global_step),
            rng=self._rng_before_validation or rng.capture(self._device),
            data=self._position.state_dict(),
            epoch_metrics=_capture_epoch_metrics(trainer),
            stopped_early=any(
                each.wait_count >= each.patience and trainer.should_stop
                for each in trainer.early_stopping_callbacks
            ),
            is_between_epochs=self._is_between_epochs,
            owes_validation=self._rng_before_validation is not None,
        )

    def capture(self, *, weights_only: bool) -> Payload:
        def save(folder: Path, location: str) -> None:
            path = folder / _ENTRY
            internals.save_without_barrier(self._trainer, path, weights_only=weights_only)

        return self._written_by_trainer(_ENTRY, save)

    def _around_new_loaders(self, original: Callable[[], None]) -> None:
        if not self._resumed:  # Lightning would give every rank the loader state of rank 0.
            original()
        self._position = DataPosition(internals.train_loaders(self._trainer), self._engine.run.warn)
        self._mark_iter()

    def _mark_iter(self) -> None:
        self._position.mark("iter")
        self._is_first_fetch = True

    def _before_fetch(self, original: Callable[[], None]) -> None:
        if self._is_first_fetch:
            self._is_first_fetch = False
            self._position.mark("first")
        original()

    def _around_epoch_start(self, original: Callable[[], None]) -> None:
        resumed, self._is_between_epochs = self._resumed, False
        if resumed:
            loaders = internals.validation_loaders(self._trainer)
            DataPosition(loaders, self._engine.run.warn).start_persistent_workers()
        if resumed and resumed.is_between_epochs:
            self._position.between_epochs(resumed.data, exhausts=False)
            self.restore_rng(resumed)
        original()

    def _around_iteration_start(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resumed, self._resumed = self._resumed, None
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if resumed:
            internals.forget_restart(trainer, starts_epoch=resumed.is_between_epochs)
        if not resumed or resumed.is_between_epochs:
            if trainer.current_epoch:
                self._mark_iter()
            original(fetcher)
            return

        def start() -> Any:
            internals.restart_iteration(trainer, fetcher)
            return fetcher

        self._is_first_fetch = False
        batches = epoch_loop.batch_progress.current.ready
        with self._engine.stopwatch.paused():
            original(fetcher)
            self._position.within_epoch(
                resumed.data, start, batches=batches, epoch=trainer.current_epoch
            )
            internals.set_fetched(fetcher, batches)
        self._engine.waited_for_data(None)
        self.restore_rng(resumed)
        if resumed.owes_validation:
            epoch_loop.on_advance_end(fetcher)

    def _around_validation(self, validate: Callable[[], Any]) -> Any:
        """Keep the RNG state, so that a run that is preempted here can repeat the validation."""
        self._rng_before_validation = rng.capture(self._device)
        result = validate()
        self._rng_before_validation = None
        return result

    def _around_batch_end(self, original: Callable[[Any], None], fetcher: Any) -> None:
        _merge_epoch_metrics(self._trainer, self._partial_metrics)
        original(fetcher)
        if not (self._engine.in_step or self._trainer.is_last_batch):
            self._save_point(self._trainer.fit_loop.done)

    def _around_epoch_end(self, original: Callable[[], None]) -> None:
        original()
        self._partial_metrics = {}
        if not (self._has_ended or self._engine.in_step):
            self._is_between_epochs = True
            self._save_point(self._trainer.fit_loop.done)

    def _save_point(self, is_done: bool) -> None:
        # Pass a stop on only here. Any earlier, Lightning would run an extra validation.
        self._has_ended = is_done or self._engine.should_stop
        self._manager.save_point(final=is_done)
        self._forward_stop()


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    unused = unused_name(run_dir, clock, ".ckpt")
    trainer.save_checkpoint(trainer.strategy.broadcast(unused))


def _capture_epoch_metrics(trainer: Any) -> dict[str, Any]:
    """Return what `self.log(on_epoch=True)` has accumulated, which Lightning does not save.

    Schedulers and callbacks act on these values, so a resume without them would not be exact.
    """
    partial, known = {}, dict(trainer.callback_metrics)
    is_whole = True
    for key, result in internals.training_results(trainer).items():
        if result.has_reset or not result.meta.on_epoch:
            continue
        if not result.is_tensor:
            is_whole = False
            continue
        size = result.cumulated_batch_size if result.meta.is_mean_reduction else None
        partial[key] = result.value, size
        if trainer.is_last_batch:  # No further batch will log this key again.
            name = result.meta.name
            value = result.value if size is None else result.value / size
            known |= dict.fromkeys({name, result.meta.forked_name(on_step=False)}, value)
    known = {name: value for name, value in known.items() if isinstance(value, torch.Tensor)}
    return {
        "partial": {} if trainer.is_last_batch else partial,
        "known": known,
        "is_whole": is_whole,
    }


def _merge_epoch_metrics(trainer: Any, partial: dict[str, Any]) -> None:
    """Add the saved sums to the keys that were logged again, and remove them from `partial`."""
    results = internals.training_results(trainer)
    for key in partial.keys() & results.keys():
        result, (value, size) = results[key], partial.pop(key)
        value = value.to(result.value.device)
        if result.meta.is_max_reduction or result.meta.is_min_reduction:
            result.value = result.meta.reduce_fx(result.value, value)
        else:
            result.value = result.value + value
        if size is not None:
            result.cumulated_batch_size = result.cumulated_batch_size + size.to(value.device)
