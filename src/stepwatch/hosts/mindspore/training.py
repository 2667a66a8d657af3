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
from stepwatch.checkpoint.manager import Checkpointer, is_wanted
from stepwatch.engine.collectives import on_rank_zero
from stepwatch.hosts.common.attachment import Session, State, unused_name
from stepwatch.hosts.mindspore import checkpoint, internals, support
from stepwatch.hosts.mindspore.steps import Steps, TimedBatches
from stepwatch.monitors.training_state.monitor import TrainingStateMonitor
from stepwatch.utils.messages import INEXACT, warn
from stepwatch.utils.patches import Patches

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

    def __init__(self, model: Any, session: Session, memory: Memory) -> None:
        self._model = model
        self._cell = internals.training_network(model)
        self._session = session
        self._memory = memory
        self._checkpointer: Checkpointer | None = None
        self._patches = Patches()
        self._patches.wrap(model, internals.LOOP, self._around_loop)

    def close(self, error: BaseException | None) -> None:
        engine, memory = self._session.engine, self._memory
        if engine:
            memory.step, memory.has_stopped = engine.clock.step, engine.run.is_stopping
            memory.next_epoch = min(engine.clock.epoch, engine.clock.total_epochs or 0)
        try:
            self._session.close(memory.step, error)
        finally:
            if self._checkpointer:
                self._checkpointer.close(error)
            self._patches.undo()

    def _around_loop(
        self,
        loop: Callable[..., None],
        end: int,
        dataset: Any,
        callbacks: Any,
        arguments: Any,
        start: int,
        *rest: Any,
    ) -> None:
        """The call asks for the epochs from `start` to `end`. Those that are done are left out."""
        if self._memory.has_stopped:
            warn("this run has been stopped, so it trains no further until the next attach")
            return
        length, clock = arguments.batch_num, Clock()
        first = start if self._memory.next_epoch is None else self._memory.next_epoch
        own_epochs, own_batches = divmod(dataset.get_init_step(), length)
        clock.epoch, clock.batch_in_epoch = first, own_batches
        clock.batches_per_epoch, clock.total_epochs = length, first + end - start
        self._start(clock, dataset, self._memory.step or first * length + own_batches)

        done_epochs = min(clock.epoch - first, end - start)
        done = done_epochs * length + clock.batch_in_epoch
        if done != own_batches and start + done_epochs < end:
            self._skip(dataset, own_epochs * length + done)
            arguments.cur_step_num += done - own_batches
        self._patches.wrap(self._model, internals.PREPARE, self._around_prepare)
        loop(end, dataset, callbacks, arguments, start + done_epochs, *rest)

    def _start(self, clock: Clock, dataset: Any, step: int) -> None:
        session, cell, ranks = self._session, self._cell, MindSporeRanks()
        session.check(support.NAME, support.lacks(cell))
        restored: State | None = None
        if is_wanted(session.plan):
            self._checkpointer = checkpointer = Checkpointer(session.plan, ranks)
            found = checkpointer.find_resume(searches=not session.has_trained)
            if found and found.manifest.step >= step:
                restored, step = checkpoint.load(found, cell, ranks), found.manifest.step
            elif found:  # The user has loaded a later one.
                checkpointer.find_resume(searches=False)
            checkpointer.check_room(step)
        save = functools.partial(self._save_natively, clock, ranks)
        checkpoints = self._checkpointer or NativeCheckpoints(save)
        host = make_host(self._model, ranks, probe=self._probe(ranks), checkpoints=checkpoints)
        engine = session.start_training(host, clock, step, restored)
        self.steps = Steps(engine, self._checkpointer, dataset.get_col_names())
        self._patches.wrap(
            self._model,
            internals.EVALUATE_IF_DUE,
            lambda evaluate, *args: None if engine.is_preempted else evaluate(*args),
        )
        if self._checkpointer:
            self._checkpointer.start(
                engine, checkpoint.Saving(cell, host.model, session, ranks.rank)
            )

    def _probe(self, ranks: MindSporeRanks) -> Probe | None:
        """It measures on every step, so it goes in only for a callback that needs it."""
        cell, memory, callbacks = self._cell, self._memory, self._session.plan.callbacks
        if not any("statistics" in each._needs() for each in callbacks):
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
        assert self._session.engine is not None
        if ms.dataset.config.get_seed() == _UNSEEDED:
            self._session.engine.run.warn(
                f"{INEXACT}: a shuffled dataset finds its order again only with mindspore.set_seed"
            )
        self._patches.set(dataset, internals.FIRST_STEP, batches)

    def _around_prepare(self, prepare: Callable[..., Any], is_train: bool, **kwargs: Any) -> Any:
        batches, network = prepare(is_train=is_train, **kwargs)
        assert self._session.engine is not None
        return TimedBatches(batches, self._session.engine) if is_train else batches, network

    def _save_natively(self, clock: Clock, ranks: MindSporeRanks) -> None:
        def write() -> None:
            path = unused_name(self._session.plan.folder, clock, ".ckpt")
            path.parent.mkdir(exist_ok=True)
            checkpoint.write_parameters(self._cell, path)

        assert self._session.engine is not None
        with self._session.engine.saving():
            on_rank_zero(ranks, write)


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
    statistics = MindSporeStatistics(cell, probe) if probe else None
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
