"""An observed run: what it installs, and how it stops and ends without the loop's help."""

import atexit
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from stepwatch.api import advice
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Capability
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.meetings import Meetings
from stepwatch.backends.torch.zero.backend import ZeroBackend
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.engine.shutdown import uncaught_exception
from stepwatch.hosts.common.observing.interception import Interception
from stepwatch.hosts.common.observing.updates import ObservedUpdates
from stepwatch.hosts.common.observing.zero import ObservedZero
from stepwatch.hosts.common.pipeline import Pipeline, batch_of
from stepwatch.hosts.common.prepared import source_of, without_progress_bar
from stepwatch.hosts.common.samples import exact_length, note_indices
from stepwatch.hosts.common.training import Trained
from stepwatch.hosts.observed.calls import ModelCalls
from stepwatch.hosts.observed.steps import Steps
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

NAME = "an observed loop"
ADVICE = {
    advice.COUNT_SAMPLES: "sw.observe(..., loader=loader) would count the loader's batches",
    advice.SHOW_BATCH: "sw.observe(..., loader=loader) would show it",
}

JOIN_IS_UNWATCHED = (
    "a loop inside join() is not watched, since ranks that have run out of data would miss "
    "stepwatch's collective. sw.Watch ends uneven epochs together, and needs no join()."
)

_USE_WATCH = "Put the loop inside sw.Watch for that"
_LACKS: dict[Capability, str] = {
    "checkpoints": f"stepwatch cannot take this loop back to its place in the data. {_USE_WATCH}",
    "reruns": f"stepwatch cannot make this loop repeat a batch. {_USE_WATCH}",
}


class Stopped(SystemExit):
    """Leaves a loop that a callback has asked to stop."""


class ObservedRun:
    _open: ClassVar[list["ObservedRun"]] = []

    def __init__(
        self,
        plan: Plan,
        trained: Trained,
        *,
        loader: Any = None,
        total_steps: int | None = None,
        data_parallel_size: int | None = None,
        calls: ModelCalls | None = None,
    ) -> None:
        """`calls` may have seen the first forward pass already."""
        lacks = trained.lacks | _LACKS
        self.plan = plan = plan.served_by(NAME, lacks)
        self.trained = trained
        self.stops_itself = False
        """Whether the loop reads `should_stop`."""
        self._asked_exit: tuple[int, SystemExit] | None = None
        self._process = os.getpid()
        self._end_earlier_runs()
        backend = trained.backend(
            scaler=None,
            cover="optimized",
            accumulates=True,
            data_parallel_size=data_parallel_size,
        )
        host = trained.host(backend, NAME, lacks, advice=ADVICE)
        self.engine = engine = Engine(plan, host, Clock(total_steps=total_steps), None)
        with ExitStack() as installed:
            installed.push(lambda kind, error, traceback: engine.close(error) if error else None)
            self._meetings = Meetings(backend.ranks, compares_collectives=not trained.pipeline)
            installed.callback(self._meetings.close)
            self._calls = calls = calls or ModelCalls.of(trained.model)
            installed.callback(calls.close)
            self._interception = Interception()
            installed.callback(self._interception.undo)
            loader = self._follow(loader, backend, installed)
            backend.samples.knows_epochs = loader is not None
            self._steps = steps = Steps(engine, calls, loader)
            self.updates = updates = (
                ObservedZero(engine, backend, steps)
                if isinstance(backend, ZeroBackend)
                else ObservedUpdates(engine, backend, steps)
            )
            steps.turns_in_a_step, steps.end_update = len(updates.indices), updates.stop_waiting
            steps.before_step = self._stop_if_asked
            self._intercept(loader)
            engine.run.step_starts_after_forward = True
            engine.start_stage("train")
            self._installed = installed.pop_all()
        self._open.append(self)
        atexit.register(self._close_at_exit)
        if multiprocessing.parent_process():  # A forked worker leaves without `atexit`.
            Finalize(self, _close_in_worker, [weakref.ref(self)], exitpriority=100)

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[None]:
        self._steps.leave_batch()
        with self.engine.stopwatch.paused("evaluation"):
            self._meetings.meet("evaluating()", self.engine.clock.step)
        with self.engine.stage(stage):
            yield

    def close(self, error: BaseException | None = None) -> None:
        if self not in self._open:
            return
        self._open.remove(self)
        atexit.unregister(self._close_at_exit)
        engine = self.engine
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            self._steps.stop_evaluating()
            if error and self._calls.count and not engine.in_step:
                engine.run.step += 1  # It came in the forward pass, before a step is seen to begin.
            if error is None and engine.run.ranks.is_connected:
                self._steps.leave_batch()
                if not engine.clock.step:
                    engine.run.warn(
                        "the observed optimizer made no update. Call observe() with the optimizer "
                        "that the loop steps, and in the thread that trains."
                    )
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._installed.close()
            engine.close(error)

    def _end_earlier_runs(self) -> None:
        """A notebook's cell may be run again, and nothing tells that its loop has ended."""
        for run in list(self._open):
            shared = set(run.trained.optimizers) & set(self.trained.optimizers)
            if shared or run.plan.folder == self.plan.folder:
                warn(f"observe() was called again, so its earlier run in {run.plan.folder} ends")
                run.close()

    def _follow(self, loader: Any, backend: TorchBackend, installed: ExitStack) -> Any:
        loader = without_progress_bar(loader)
        if loader is None:
            return None
        run = self.engine.run
        lengths = run.ranks.gather(exact_length(loader))
        if len(set(lengths.values())) > 1:
            run.warn(
                f"the ranks' loaders have different numbers of batches, {lengths}, so a loop over "
                "epochs will fall out of step. Give them equal lengths, or use sw.Watch."
            )
        if type(loader).__module__ == "builtins" or not hasattr(type(loader), "__iter__"):
            run.warn(f"loader= is ignored: stepwatch cannot follow a {type(loader).__name__}")
            return None
        source, patches = source_of(loader), Patches()
        installed.callback(patches.undo)
        note_indices(self.plan, source, patches)
        backend.samples.loader = lambda: source if self._is_in_step_with_loader() else None
        return loader

    def _is_in_step_with_loader(self) -> bool:
        return self._steps.loader is not None and self._steps.loader.is_in_step

    def _intercept(self, loader: Any) -> None:
        interception = self._interception
        self.updates.intercept(interception)
        if self._steps.loader:
            interception.iteration(loader, self._steps.loader.around_iter)
        if stages := self.trained.pipeline:
            interception.method(stages.schedule, "step", partial(self.around_schedule, stages))
        interception.function(sys, "exit", self._around_exit)
        interception.scripting()
        if self.engine.run.world_size > 1:
            # Not `destroy_process_group`, which a script may have imported already. It calls this.
            interception.function(dist.ProcessGroup, "shutdown", self._around_shutdown)
            interception.function(Join, "__enter__", self._around_join)

    def _stop_if_asked(self) -> None:
        """The rest of the last step's loop body has run. The code after the loop may not."""
        run = self.engine.run
        if not self.engine.should_stop or self.stops_itself:
            return
        with run.paused():
            where = self._save_weights()
        run.warn(f"leaving the loop, whose weights are in {where}")
        self.close()
        run.ranks.barrier()  # A launcher kills the other ranks when one exits.
        raise Stopped

    def _save_weights(self) -> Path:
        run, trained = self.engine.run, self.trained
        if trained.deepspeed:
            trained.deepspeed.save_checkpoint(folder := run.artifacts.folder / "weights-at-stop")
            return folder
        model = trained.model
        state = {wrappers.bare_key(model, key): each for key, each in model.state_dict().items()}
        is_split = trained.pipeline or any(map(wrappers.is_dtensor, state.values()))
        name = f"weights-at-stop{f'-rank{run.rank}' if is_split else ''}.pt"
        if is_split or run.rank == 0:
            with run.artifacts.creating(name) as staged:
                torch.save(state, staged)
        return run.artifacts.folder / name

    def around_schedule(
        self, stages: Pipeline, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not stages.is_training or self.engine.is_evaluating:
            return step(*args, **kwargs)
        assert isinstance(self.updates, ObservedUpdates)
        self._calls.note(batch_of(args, kwargs))
        result = self.updates.around_pipeline(partial(stages.run, step, *args, **kwargs))
        self._calls.take()  # The passes of the schedule's own micro-batches.
        return result

    def _around_exit(self, exit_: Callable[..., None], status: Any = None) -> None:
        """`atexit` is not told the exit code. The script may yet catch this and train on."""
        self._asked_exit = self.engine.clock.step, SystemExit(status)
        exit_(status)

    def _around_shutdown(self, shutdown: Callable[[Any], None], group: Any) -> None:
        if group is dist.group.WORLD:
            self.close(sys.exception())
        shutdown(group)

    def _around_join(self, enter: Callable[[Any], Any], join: Any) -> Any:
        self.engine.run.warn(JOIN_IS_UNWATCHED)
        self.close()
        return enter(join)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            step, status = self._asked_exit or (None, None)
            self.close(uncaught_exception() or (status if step == self.engine.clock.step else None))


def _close_in_worker(reference: "weakref.ref[ObservedRun]") -> None:
    if run := reference():
        run.close(sys.exception())
