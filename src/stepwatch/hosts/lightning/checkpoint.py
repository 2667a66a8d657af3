"""Saves Lightning's checkpoints through stepwatch's commit, and resumes from them exactly."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stepwatch.api.clock import Clock
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.checkpoint.save_job import Payload
from stepwatch.hosts.common.attachment import Attachment, unused_name
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving, find_place
from stepwatch.hosts.lightning import internals, own_parts

_ENTRY = "lightning.ckpt"


@dataclass(kw_only=True)
class LightningState(RankState):
    epoch_metrics: dict[str, Any]
    stopped_early: bool
    is_between_epochs: bool
    owes_validation: bool
    """Whether the save interrupted a validation, which a resume must then run again."""
    schedulers: list[str] | None = None
    """The classes in use at the save. A callback may have added or replaced one."""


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
        super().__init__(attachment.running, trainer.strategy.root_device, trainer.optimizers)
        self._trainer = trainer
        self._attachment = attachment
        self._manager = manager
        self._resumed = resumed
        self._forward_stop = forward_stop
        patches = attachment.patches
        self._position = DataPosition([], manager.doubt)
        self._is_first_fetch = self._is_between_epochs = self._has_ended = False
        self._has_stopped_early = False
        self._rng_before_validation: dict[str, Any] | None = None

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches.wrap(fit_loop, internals.BEFORE_FIRST_ITER, self._around_new_loaders)
        patches.wrap(fit_loop, "on_advance_start", self._around_epoch_start)
        patches.wrap(fit_loop, "on_advance_end", self._around_epoch_end)
        patches.wrap(epoch_loop, "on_run_start", self._around_iteration_start)
        patches.wrap(epoch_loop, internals.BEFORE_FETCH, self._before_fetch)
        patches.wrap(epoch_loop, "on_advance_end", self._around_batch_end)
        patches.wrap(epoch_loop.val_loop, "run", self._around_validation)
        self._keeper.note_frozen()
        manager.start(self._engine, self)
        if internals.has_train_loaders(trainer):  # As after `estimated_stepping_batches`.
            self._follow_loaders()
        self._partial_metrics: dict[str, Any] = {}
        if resumed:
            metrics = resumed.epoch_metrics
            self._partial_metrics = metrics["partial"]
            trainer.callback_metrics.update(metrics["known"])
            _restore_metric_objects(self._model, metrics.get("objects", {}), self._device)
            if not metrics["is_whole"]:
                manager.doubt("logged Metric objects restart mid-epoch", shows_in_steps=False)
            if resumed.stopped_early:
                self._engine.run.warn("early stopping has ended this run, so no step is taken")
            patches.wrap(fit_loop, "run", functools.partial(self._around_resumed_fit, resumed))

    def _around_resumed_fit(self, resumed: LightningState, run: Callable[[], None]) -> None:
        self._has_stopped_early = resumed.stopped_early
        if not resumed.stopped_early:
            run()
        found = self._manager.resumed
        # With an ending, the checkpoint has the weights that the run delivered.
        if self._engine.clock.step == self._engine.first_step and found and not found.ending:
            internals.deliver_averages(self._trainer)

    def has_reached_goal(self) -> bool:
        trainer = self._trainer
        return self._has_stopped_early or any(
            each.wait_count >= each.patience and trainer.should_stop
            for each in trainer.early_stopping_callbacks
        )

    def rank_state(self) -> LightningState:
        trainer = self._trainer
        done = (
            0
            if self._is_between_epochs
            else trainer.fit_loop.epoch_loop.batch_progress.current.ready
        )
        return LightningState(
            run=self._attachment.running_state(trainer.global_step),
            rng=self._rng_before_validation or rng.capture(self._device),
            data=self._position.state_dict(done, self._engine.run.ranks),
            epoch_metrics=_capture_epoch_metrics(trainer),
            stopped_early=self.has_reached_goal(),
            is_between_epochs=self._is_between_epochs,
            owes_validation=self._rng_before_validation is not None,
            schedulers=internals.scheduler_names(trainer),
        )

    def payload(self, *, weights_only: bool) -> Payload:
        def save(folder: Path, location: str) -> None:
            dumped = internals.checkpoint_connector(self._trainer).dump_checkpoint(weights_only)
            own_parts.write(dumped, folder, self._engine.run.ranks)
            # Not the trainer's own method: at its barrier, ranks would wait for one that failed.
            self._trainer.strategy.save_checkpoint(dumped, folder / _ENTRY)

        return self._written_by_trainer(_ENTRY, save, is_resumable=not weights_only)

    def _around_new_loaders(self, original: Callable[[], None]) -> None:
        if not self._resumed:  # Lightning would give every rank the loader state of rank 0.
            original()
        self._follow_loaders()

    def _follow_loaders(self) -> None:
        self._position = DataPosition(internals.train_loaders(self._trainer), self._manager.doubt)
        self._position.note_samples(self._attachment.patches)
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
            DataPosition(loaders, self._manager.doubt).start_persistent_workers()
            internals.reinstall_swa_scheduler(self._trainer)
        if resumed and resumed.is_between_epochs:
            self._position.between_epochs(resumed.data, exhausts=False)
            self.restore_rng(resumed)
        original()

    def _around_iteration_start(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resumed, self._resumed = self._resumed, None
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if resumed:
            internals.forget_restart(trainer, starts_epoch=resumed.is_between_epochs)
            self._check_schedulers(resumed)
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
            found, ranks = self._manager.resumed, self._engine.run.ranks
            batches = find_place(self._position, resumed, batches, found, ranks).done
            internals.set_batch_in_epoch(trainer, batches)
            self._position.within_epoch(
                resumed.data,
                start,
                batches=batches,
                epoch=trainer.current_epoch,
                tick=self._engine.stopwatch.tick,
            )
            internals.set_fetched(fetcher, batches)
        self._engine.waited_for_data(None)
        self.restore_rng(resumed)
        if resumed.owes_validation:
            epoch_loop.on_advance_end(fetcher)

    def _check_schedulers(self, resumed: LightningState) -> None:
        """One that steps at the end of an epoch would not show in the repeated steps."""
        lost = set(resumed.schedulers or ()) - set(internals.scheduler_names(self._trainer))
        if lost and not resumed.is_between_epochs:
            self._manager.doubt(
                f"the saved run used the scheduler {', '.join(sorted(lost))}, and this one does "
                "not. If a callback installs it, do that in on_train_start too",
                shows_in_steps=False,
            )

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
    is_whole, objects = True, {}
    names = {id(each): name for name, each in wrappers.named_modules(trainer.lightning_module)}
    for key, result in internals.training_results(trainer).items():
        if result.has_reset or not result.meta.on_epoch:
            continue
        if not result.is_tensor:
            if name := names.get(id(result.value)):
                objects[name] = result.value.metric_state, result.value.update_count
            is_whole &= name is not None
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
        "objects": {} if trainer.is_last_batch else objects,
        "is_whole": is_whole,
    }


def _restore_metric_objects(model: Any, saved: dict[str, Any], device: torch.device) -> None:
    modules = dict(wrappers.named_modules(model))
    for name in saved.keys() & modules.keys():
        states, modules[name]._update_count = saved[name]
        for key, value in states.items():
            is_list = isinstance(value, list)
            setattr(
                modules[name], key, [e.to(device) for e in value] if is_list else value.to(device)
            )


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
