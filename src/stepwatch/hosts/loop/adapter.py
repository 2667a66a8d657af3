"""A `Watch` that has started: its engine, its steps and its checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepwatch.api.clock import Clock, Stage
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.hosts.loop.checkpoint import LoopSaving, LoopState, load
from stepwatch.hosts.loop.steps import Steps
from stepwatch.hosts.loop.support import NAME, Setup, lacks
from stepwatch.utils.messages import INEXACT

_INTERRUPTED = "an evaluation was interrupted, so random draws during or after it are missing"
OWN_COUNTERS_WARNING = (
    "this loop counts its own epochs or steps, and a resume cannot restore those counters. "
    "Start them from watch.clock.epoch or watch.clock.step, or pass epochs= or steps= to batches()."
)


class LoopRun:
    """One launch of a `Watch`. It resumes from `loaded`, or else from the newest checkpoint."""

    def __init__(
        self,
        plan: Plan,
        setup: Setup,
        clock: Clock,
        *,
        loaded: Mapping[str, Any] | None,
        data_parallel_size: int | None,
    ) -> None:
        self._setup = setup
        self._backend = backend = TorchBackend(
            setup.model,
            setup.optimizers,
            scaler=setup.scaler,
            cover="optimized",
            accumulates=setup.accumulate > 1,
            data_parallel_size=data_parallel_size,
        )
        self.saves_in_batches = False
        self._manager = None if lacks(setup) else CheckpointManager(plan, backend.ranks)
        host = backend.host(NAME, lacks=lacks(setup), checkpoints=self._manager, extras=setup.state)
        with ExitStack() as on_failure:
            if self._manager:
                on_failure.callback(self._manager.close)
            self.resumed = self._state_for_this_rank(loaded) if loaded else None
            """This rank's saved state, until `batches()` has restored the position in the data."""
            if self._manager:
                self._resume(self._manager)
            self.engine = Engine(plan, host, clock, self.resumed.run if self.resumed else None)
            on_failure.push(lambda kind, error, traceback: self.engine.close(error))
            self.steps = Steps(self.engine, setup, backend)
            self.saving = LoopSaving(self.engine, setup, backend.device)
            if self._manager:
                self._manager.start(self.engine, self.saving)
            if self.resumed:
                self.engine.mark("checkpoint load", "checkpoint")
            self.engine.start_stage("train")
            if self.resumed:
                self.saving.restore_rng(self.resumed)
                if self.resumed.in_evaluation:
                    self.engine.run.warn(f"{INEXACT}: {_INTERRUPTED}")
            on_failure.pop_all()

    def step(self) -> None:
        self.steps.step()
        manager = self._manager
        if manager is None or self.engine.in_step:
            return
        if not self.saves_in_batches:
            if self.resumed is not None and manager.resumed:
                self.engine.run.warn(OWN_COUNTERS_WARNING)
            total = self.engine.clock.total_steps
            self.save_point(final=total is not None and self.engine.clock.step >= total)
        elif manager.note_due():
            manager.mark_weights()

    def save_point(self, *, final: bool = False) -> None:
        if self._manager and not self.engine.in_step:
            self._manager.save_point(final=final)

    def clean_up_after_break(self) -> None:
        if self.steps.has_left_loop:
            self.saves_in_batches = False
            self.steps.clean_up_after_break()

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[None]:
        with self.engine.stage(stage), ExitStack() as hooks:
            is_alone = self.engine.run.world_size == 1
            if is_alone and self._manager and self._manager.interrupts_evaluation:
                hooks.enter_context(self._setup.model.register_forward_hook(self._after_forward))
            yield
        if not self.saves_in_batches:
            self.save_point()

    def close(self, error: BaseException | None) -> None:
        try:
            if error is None and not self.engine.closed and self._backend.ranks.is_connected:
                self.clean_up_after_break()
                if self._manager:
                    self._manager.save_point(final=True)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.steps.sync.defer(False)
            self.engine.close(error)

    def _after_forward(self, *_: Any) -> None:
        """Count a forward pass as a batch, in an evaluation that does not use `batches()`."""
        if not torch.compiler.is_compiling() and not self.engine.in_evaluation_batch:
            self.engine.start_batch(None)
            self.engine.end_batch()

    def _state_for_this_rank(self, loaded: Mapping[str, Any]) -> LoopState:
        """Drop the RNG and loader state if another rank saved them, as each rank needs its own."""
        state = LoopState.from_dict(loaded)
        if state.rank != self._backend.ranks.rank:
            state.rng, state.data = None, {**state.data, "loaders": None}
        return state

    def _resume(self, manager: CheckpointManager) -> None:
        if found := manager.find_resume(searches=self.resumed is None):
            self.resumed = load(found, self._setup, self._backend.ranks)
        manager.check_room(self.resumed.run["clock"]["step"] if self.resumed else 0)
