"""One `train` or `fit` of a MindSpore model, from its resume to its close."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from stepwatch.api.clock import Clock
from stepwatch.api.host import Checkpoints, Host, NativeCheckpoints
from stepwatch.backends.mindspore.arrays import MindSporeArrays
from stepwatch.backends.mindspore.device import MindSporeDevice
from stepwatch.backends.mindspore.gradients import MindSporeStatistics, Probe
from stepwatch.backends.mindspore.inspector import MindSporeInspector
from stepwatch.backends.mindspore.learning_rates import MindSporeLearningRates
from stepwatch.backends.mindspore.ranks import MindSporeRanks
from stepwatch.hosts.common.adapter import check_once
from stepwatch.hosts.common.attachment import Attachment, State, unused_name
from stepwatch.hosts.mindspore import checkpoint, internals, support
from stepwatch.hosts.mindspore.steps import Steps, TimedBatches
from stepwatch.monitors.training_state.monitor import TrainingStateMonitor
from stepwatch.utils.messages import INEXACT, warn

_UNSEEDED = 5489
"""What MindSpore's datasets give as their seed until one is set."""


@dataclass
class Memory:
    """What one call leaves for the next. A model keeps no count, but its weights go on."""

    step: int = 0
    next_epoch: int | None = None
    """The first epoch that the next call stands for, which a resume may have passed already."""
    has_stopped: bool = False
    probe: Probe | None = None
    """Kept, so that its graph is compiled once."""


class Training:
    steps: Steps

    def __init__(self, model: Any, attachment: Attachment, memory: Memory) -> None:
        self._model = model
        self._cell = internals.training_network(model)
        self._attachment = attachment
        self._memory = memory
        self._patches = attachment.patches
        self._patches.wrap(model, internals.LOOP, self._around_loop)
        self._patches.wrap(model, internals.SINK_LOOP, lambda *_: support.refuse_sink_mode())

    def close(self, error: BaseException | None) -> None:
        engine, memory = self._attachment.engine, self._memory
        if engine and engine.run.is_training:
            memory.step, memory.has_stopped = engine.clock.step, engine.run.is_stopping
            memory.next_epoch = min(engine.clock.epoch, engine.clock.total_epochs or 0)
        self._attachment.close(engine.clock.step if engine else memory.step, error)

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
        """The call asks for the epochs from `start` to `end`. Those that are done are left out."""
        validation_data, _, validates_in_sink_mode = validation
        if validation_data is not None and validates_in_sink_mode:
            support.refuse_sink_mode()
        check_once(arguments.list_callback)
        if self._memory.has_stopped:
            warn("this run has been stopped, so it trains no further until the next attach")
            return
        length = arguments.batch_num
        first = start if self._memory.next_epoch is None else self._memory.next_epoch
        own_epochs, own_batches = divmod(dataset.get_init_step(), length)
        clock = Clock(
            epoch=first,
            batch_in_epoch=own_batches,
            batches_per_epoch=length,
            total_epochs=first + end - start,
        )
        self._start(clock, dataset, self._memory.step or first * length + own_batches)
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
        if manager := attachment.open_checkpoints(ranks):
            found = manager.find_resume(searches=not attachment.has_trained)
            if found and found.manifest.step >= step:
                restored, step = checkpoint.load(found, cell, ranks), found.manifest.step
            elif found:  # The user has loaded a later one.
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
        """It measures on every step, so it goes in only for a callback that needs it."""
        cell, memory, callbacks = self._cell, self._memory, self._attachment.plan.callbacks
        if not any("statistics" in each.get_needs() for each in callbacks):
            return None
        if memory.probe is None or memory.probe.reducer is not cell.grad_reducer:
            is_asked = any(isinstance(each, TrainingStateMonitor) for each in callbacks)
            count = len(cell.optimizer.parameters)
            memory.probe = Probe(
                cell.grad_reducer, count, sees_local=is_asked and ranks.world_size > 1
            )
        memory.probe.put_into(cell, self._patches)
        return memory.probe

    def _skip(self, dataset: Any, batches: int) -> None:
        if ms.dataset.config.get_seed() == _UNSEEDED:
            self._attachment.running.run.warn(
                f"{INEXACT}: a shuffled dataset finds its order again only with mindspore.set_seed"
            )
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
        trainer=model,
        model=network,
        optimizers=[] if optimizer is None else [optimizer],
        arrays=MindSporeArrays(),
        ranks=ranks,
        device=MindSporeDevice(),
        statistics=statistics,
        inspector=MindSporeInspector(network, optimizer, statistics) if statistics else None,
        learning_rates=None if optimizer is None else MindSporeLearningRates(optimizer),
        checkpoints=checkpoints,
        lacks=lacks,
        evaluates_between_starts=True,
        packages=("mindspore",),
    )
