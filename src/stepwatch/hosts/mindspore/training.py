"""One `train` or `fit` of a MindSpore model, from its resume to its close."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from stepwatch.api.checkpoints import Checkpoints, NativeCheckpoints
from stepwatch.api.clock import Clock
from stepwatch.api.host import Host
from stepwatch.backends.mindspore.arrays import MindSporeArrays
from stepwatch.backends.mindspore.device import MindSporeDevice
from stepwatch.backends.mindspore.gradients import MindSporeStatistics, Probe
from stepwatch.backends.mindspore.inspector import MindSporeInspector
from stepwatch.backends.mindspore.learning_rates import MindSporeLearningRates
from stepwatch.backends.mindspore.probe import MindSporeProbe
from stepwatch.backends.mindspore.ranks import MindSporeRanks
from stepwatch.hosts.common.adapter import check_once
from stepwatch.hosts.common.attachment import Attachment, State, unused_name
from stepwatch.hosts.mindspore import checkpoint, internals, support
from stepwatch.hosts.mindspore.steps import Steps, TimedBatches
from stepwatch.monitors.training_state.monitor import TrainingStateMonitor
from stepwatch.utils.messages import INEXACT, warn

_UNSEEDED = 5489
"""The seed that MindSpore's datasets report until the user sets one."""


@dataclass
class Progress:
    """What one call leaves for the next. A `Model` keeps its weights, but no step count."""

    step: int = 0
    next_epoch: int | None = None
    """The epoch at which the next call begins. A resume may already be past it."""
    has_stopped: bool = False
    probe: Probe | None = None
    """The probe is reused, so that its graph is compiled only once."""


class Training:
    steps: Steps

    def __init__(self, model: Any, attachment: Attachment, progress: Progress) -> None:
        self._model = model
        self._cell = internals.training_network(model)
        self._attachment = attachment
        self._progress = progress
        self._patches = attachment.patches
        self._patches.wrap(model, internals.LOOP, self._around_loop)
        self._patches.wrap(model, internals.SINK_LOOP, lambda *_: support.refuse_sink_mode())

    def close(self, error: BaseException | None) -> None:
        engine, progress = self._attachment.engine, self._progress
        if engine and engine.run.is_training:
            progress.step, progress.has_stopped = engine.clock.step, engine.run.is_stopping
            progress.next_epoch = min(engine.clock.epoch, engine.clock.total_epochs or 0)
        self._attachment.close(engine.clock.step if engine else progress.step, error)

    def _around_loop(
        self,
        loop: Callable[..., None],
        end: int,
        dataset: Any,
        callbacks: Any,
        arguments: Any,
        start: int,
        validation: tuple[Any, Any, bool],
    ) -> None:
        """Run the epochs from `start` to `end`, skipping those that a resume has completed."""
        validation_data, _, validates_in_sink_mode = validation
        if validation_data is not None and validates_in_sink_mode:
            support.refuse_sink_mode()
        check_once(arguments.list_callback)
        if self._progress.has_stopped:
            warn("this run was stopped, so it trains no further until you attach stepwatch again")
            return
        length = arguments.batch_num
        first = start if self._progress.next_epoch is None else self._progress.next_epoch
        own_epochs, own_batches = divmod(dataset.get_init_step(), length)
        clock = Clock(
            epoch=first,
            batch_in_epoch=own_batches,
            batches_per_epoch=length,
            total_epochs=first + end - start,
        )
        self._start(clock, dataset, self._progress.step or first * length + own_batches)
        done_epochs = min(clock.epoch - first, end - start)
        done = done_epochs * length + clock.batch_in_epoch
        if done != own_batches and start + done_epochs < end:
            self._skip(dataset, own_epochs * length + done)
            arguments.cur_step_num += done - own_batches
        self._patches.wrap(self._model, internals.PREPARE, self._around_prepare)
        loop(end, dataset, callbacks, arguments, start + done_epochs, validation)

    def _start(self, clock: Clock, dataset: Any, step: int) -> None:
        attachment, cell, ranks = self._attachment, self._cell, MindSporeRanks()
        attachment.check(support.NAME, support.lacks(cell))
        restored: State | None = None
        if not attachment.has_trained:  # A run's settings are those of its first `train`.
            asked = checkpoint.settings_of(cell, dataset, ranks)
            attachment.ask({"total_epochs": clock.total_epochs, **asked})
            if not step:
                attachment.choose_folder(ranks, checkpoint.weights_mark(cell))
        if manager := attachment.open_checkpoints(ranks):
            found = manager.find_resume(searches=not attachment.has_trained)
            if found and found.manifest.step >= step:
                restored = checkpoint.load(found, cell, ranks, attachment.plan.settings)
                step = found.manifest.step
                saved_size = found.manifest.settings.get("batch_size", dataset.get_batch_size())
                if restored["clock"]["batch_in_epoch"] and saved_size != dataset.get_batch_size():
                    manager.doubt("with another batch size, this epoch may repeat or skip samples")
            elif found:  # The user has loaded a later checkpoint.
                manager.find_resume(searches=False)
            manager.check_room(step)
        save = functools.partial(self._save_natively, clock, ranks)
        checkpoints = manager or NativeCheckpoints(save)
        host = make_host(self._model, ranks, probe=self._probe(ranks), checkpoints=checkpoints)
        engine = attachment.start_training(host, clock, step, restored)
        self.steps = Steps(engine, manager, dataset.get_col_names())
        self._patches.wrap(
            self._model,
            internals.EVALUATE_IF_DUE,
            lambda evaluate, *args: None if engine.is_preempted else evaluate(*args),
        )
        if manager:
            manager.start(engine, checkpoint.Saving(cell, host.model, attachment, ranks.rank))

    def _probe(self, ranks: MindSporeRanks) -> Probe | None:
        """Install the gradient probe, but only if a callback needs it: it runs on every step."""
        cell, progress, callbacks = self._cell, self._progress, self._attachment.plan.callbacks
        if not any("statistics" in each.get_needs() for each in callbacks):
            return None
        if progress.probe is None or progress.probe.reducer is not cell.grad_reducer:
            is_asked = any(isinstance(each, TrainingStateMonitor) for each in callbacks)
            count = len(cell.optimizer.parameters)
            progress.probe = Probe(
                cell.grad_reducer, count, sees_local=is_asked and ranks.world_size > 1
            )
        progress.probe.put_into(cell, self._patches)
        return progress.probe

    def _skip(self, dataset: Any, batches: int) -> None:
        if ms.dataset.config.get_seed() == _UNSEEDED:
            reason = "without mindspore.set_seed, a shuffled dataset changes its order"
            if self._attachment.manager:
                self._attachment.manager.doubt(reason)
            else:
                self._attachment.running.run.warn(f"{INEXACT}: {reason}")
        self._patches.set(dataset, internals.FIRST_STEP, batches)

    def _around_prepare(self, prepare: Callable[..., Any], is_train: bool, **kwargs: Any) -> Any:
        batches, network = prepare(is_train=is_train, **kwargs)
        return TimedBatches(batches, self._attachment.running) if is_train else batches, network

    def _save_natively(self, clock: Clock, ranks: MindSporeRanks) -> None:
        def write() -> None:
            path = unused_name(self._attachment.plan.folder, clock, ".ckpt")
            path.parent.mkdir(exist_ok=True)
            checkpoint.write_parameters(self._cell, path)

        with self._attachment.running.saving():
            ranks.on_rank_zero(write)


def make_host(
    model: Any,
    ranks: MindSporeRanks,
    *,
    probe: Probe | None = None,
    checkpoints: Checkpoints | None = None,
) -> Host:
    cell, network = internals.training_network(model), internals.users_network(model)
    lacks, optimizer = support.lacks(cell), getattr(cell, "optimizer", None)
    if network is cell:
        network = getattr(cell, "network", cell)
    statistics = (
        MindSporeStatistics(cell, probe, may_clip=not support.is_stock(cell)) if probe else None
    )
    return Host(
        name=support.NAME,
        advice=support.ADVICE,
        trainer=model,
        model=network,
        optimizers=[] if optimizer is None else [optimizer],
        arrays=MindSporeArrays(),
        ranks=ranks,
        device=MindSporeDevice(),
        statistics=statistics,
        inspector=MindSporeInspector(network, optimizer, statistics) if statistics else None,
        probe=MindSporeProbe(network, optimizer, is_replicated=not support.is_model_parallel()),
        learning_rates=None if optimizer is None else MindSporeLearningRates(optimizer),
        checkpoints=checkpoints,
        lacks=lacks,
        evaluates_between_starts=True,
        packages=("mindspore",),
    )
