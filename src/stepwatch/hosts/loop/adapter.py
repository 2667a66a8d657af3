"""A `Watch` that has started: its engine, its steps and its checkpoints."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from stepwatch.api.clock import Clock, Pause, Stage
from stepwatch.backends.torch.meetings import Meetings
from stepwatch.checkpoint import ownership, settings
from stepwatch.checkpoint.manager import CheckpointManager, is_wanted
from stepwatch.checkpoint.resume import Resume
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.hosts.common.prepared import stop_autocast
from stepwatch.hosts.common.samples import note_indices
from stepwatch.hosts.loop.checkpoint import LoopSaving, LoopState
from stepwatch.hosts.loop.deepspeed import ZeroSaving
from stepwatch.hosts.loop.resuming import Resuming
from stepwatch.hosts.loop.steps import Steps
from stepwatch.hosts.loop.support import ADVICE, NAME, Setup
from stepwatch.utils.errors import OtherRunError
from stepwatch.utils.messages import INEXACT
from stepwatch.utils.patches import Patches, Transient, hide_transients

_INTERRUPTED = "an evaluation was interrupted, so the code after it did not run for that step"
_SAVED_AT_TOTAL = "it was saved as batches() ended, before any code that follows that loop had run"
_OWN_COUNTERS = (
    "this loop counts its own epochs or steps, and has not read watch.clock since it resumed. "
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
        data: Mapping[str, Any] | None = None,
    ) -> None:
        """`data` are the settings from the first `batches()`, if they are known already."""
        self._setup = setup
        self._backend = backend = setup.backend(
            scaler=setup.scaler,
            cover=setup.cover,
            accumulates=setup.accumulate > 1,
            data_parallel_size=data_parallel_size,
        )
        self.saves_in_batches = self.knows_its_place = self._has_begun = False
        self.has_read_clock = self._has_had_total = self.has_reported_uneven_data = False
        self.has_outer_loop = False
        """Whether the script asks for one epoch at a time, so that no total is the run's end."""
        self.has_seen_data = data is not None
        self.patches = Patches()
        self._resuming = Resuming(plan, setup, backend, clock)
        settings.ask(plan, data or {})
        can_save = "checkpoints" not in setup.lacks
        if can_save and not loaded:
            plan = ownership.choose_folder(plan, backend.ranks, self._resuming.weights_mark)
        self.plan = plan
        self._manager = CheckpointManager(plan, backend.ranks) if can_save else None
        host = setup.host(
            backend, NAME, setup.lacks, advice=ADVICE, checkpoints=self._manager, extras=setup.state
        )
        with ExitStack() as on_failure:
            on_failure.callback(self.patches.undo)
            if self._manager:
                on_failure.callback(self._manager.close)
            self.resumed = self._state_for_this_rank(loaded) if loaded else None
            """This rank's saved state, until `batches()` has restored the position in the data."""
            if self._manager:
                self._resume(self._manager)
            self.engine = Engine(plan, host, clock, self.resumed.run if self.resumed else None)
            on_failure.push(lambda kind, error, traceback: self.engine.close(error))
            self.steps = Steps(self.engine, setup, backend)
            self._meetings = Meetings(backend.ranks, compares_collectives=not setup.pipeline)
            on_failure.callback(self._meetings.close)
            self._patch_libraries()
            saving = ZeroSaving if setup.deepspeed else LoopSaving
            self.saving = saving(self.engine, setup, backend, self._resuming.unlisted)
            if self._manager and is_wanted(plan):
                self.saving.note_frozen()
            if self._manager:
                self._manager.start(self.engine, self.saving)
            if self.resumed:
                self.engine.mark("checkpoint load", "checkpoint")
            self.engine.start_stage("train")
            if self.resumed:
                self.saving.restore_rng(self.resumed)
                if self.resumed.in_evaluation:
                    self.doubt(_INTERRUPTED)
            on_failure.pop_all()

    @property
    def checkpoint(self) -> Resume | None:
        return self._manager.resumed if self._manager else None

    def doubt(self, reason: str) -> None:
        if self._manager:
            self._manager.doubt(reason)
        else:
            self.engine.run.warn(f"{INEXACT}: {reason}")

    def is_run_for(self, data: Mapping[str, Any]) -> bool:
        """Take the first `batches()`' settings. If they ask for another run, end this one."""
        self.has_seen_data = True
        plan, resuming = self.plan, self._resuming
        settings.ask(plan, data)
        if self._manager and self.checkpoint and not self._has_begun:
            # If the load cannot be undone, the folder is as good as named.
            fixed = plan if resuming.can_undo else replace(plan, has_default_folder=False)
            try:
                chosen = ownership.choose_folder(
                    fixed,
                    self._backend.ranks,
                    resuming.weights_mark,
                    tells=False,
                    opened=self._manager.directories,
                )
            except OtherRunError as error:
                self.close(error)
                raise
            if chosen.folder != plan.folder:
                self.engine.run.warn("that run has other data, so its state is unloaded again")
                self.close(OtherRunError())
                resuming.undo()
                return False
        self.engine.outputs.record_launch({})
        return True

    def follow(self, loader: Any) -> None:
        self._backend.samples.loader = lambda: loader
        note_indices(self.plan, loader, self.patches)

    def note_total(self, epochs: int | None) -> None:
        """Recognize `for e in range(watch.clock.epoch, n): watch.batches(loader, epochs=e + 1)`.

        After a resume, that loop skips the code that follows `batches()` in the saved epoch. So
        saves must wait for that code.
        """
        clock, is_first, self._has_had_total = self.engine.clock, not self._has_had_total, True
        is_next = self.has_read_clock and epochs == clock.epoch + 1
        self.saving.may_go_on = is_next and (is_first or self.saving.may_go_on)
        if self.has_outer_loop or not (self._manager and self.saving.may_go_on):
            return
        if is_first:
            saved = self.checkpoint.manifest.settings if self.checkpoint else {}
            self.has_outer_loop = saved.get("total_epochs", 0) is None
            if saved.get("total_epochs") == clock.epoch:
                self.doubt(_SAVED_AT_TOTAL)
        else:
            self.has_outer_loop = True
            self._manager.save_again()
        if self.has_outer_loop:
            settings.ask(self.plan, {"total_epochs": None})

    def training_begins(self) -> None:
        """Call before each micro-batch's backward pass. Only the first call counts."""
        if self._has_begun:
            return
        self._has_begun = True
        self._resuming.training_begins()
        clock = self.engine.clock
        starts_over = bool(clock.epoch) if self.saves_in_batches else True
        if self.checkpoint and starts_over and not (self.knows_its_place or self._has_counter()):
            self.engine.run.warn(f"{INEXACT}: {_OWN_COUNTERS}")

    def _has_counter(self) -> bool:
        """Whether a `state=` object seems to count the steps or the epochs."""
        clock = self.engine.clock
        near = {count + off for count in (clock.step, clock.epoch) for off in (-1, 0, 1)} - {-1, 0}
        states = (each.state_dict() for each in self._setup.state.values())
        values = (value for each in states if isinstance(each, Mapping) for value in each.values())
        return any(type(value) is int and value in near for value in values)

    def step(self, closure: Callable[[], Any] | None, turn: int | None) -> bool:
        if closure:
            self.training_begins()
        has_updated: bool = self.steps.step(closure) if turn is None else self.steps.take_turn(turn)
        self._after_update()
        return has_updated

    def end_turns(self) -> None:
        """The loop turns to something else, so a step in which optimizers took turns is over."""
        engine = self.engine
        if engine.in_step and not (engine.closed or engine.is_evaluating or engine.hooks.current):
            self.steps.end_turns()
            self._after_update()

    def _after_update(self) -> None:
        manager = self._manager
        if manager is None or self.engine.in_step:
            return
        if not self.saves_in_batches:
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
    def saving_by_script(self) -> Iterator[None]:
        self._meet("saving()", "saving")
        with self.engine.saving():
            yield

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[None]:
        self._meet("evaluating()", "evaluation")
        with self.engine.stage(stage), ExitStack() as hooks:
            hooks.callback(hide_transients(self._setup.model._forward_hooks))
            is_alone = self.engine.run.world_size == 1
            if is_alone and self._manager and self._manager.interrupts_evaluation:
                hooks.enter_context(
                    self._setup.model.register_forward_hook(Transient(self._after_forward))
                )
            if self.saving.follows_evaluations:
                look = self.saving.look_for_scored_weights
                hooks.enter_context(self._setup.model.register_forward_hook(Transient(look)))
            yield
        if not self.saves_in_batches:
            self.save_point()

    def close(self, error: BaseException | None) -> None:
        try:
            if error is None and not self.engine.closed and self._backend.ranks.is_connected:
                self.clean_up_after_break()
                self.end_turns()
                if self._manager:
                    self._manager.save_point(final=True)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.steps.sync.defer(False)
            self.patches.undo()
            self._meetings.close()
            self.engine.close(error)

    def _meet(self, block: str, pause: Pause) -> None:
        self.end_turns()
        with self.engine.stopwatch.paused(pause):
            self._meetings.meet(block, self.engine.clock.step)

    def _patch_libraries(self) -> None:
        setup, patches = self._setup, self.patches
        self._backend.precision.when_switched_off(lambda: stop_autocast(setup.model, patches))
        if setup.pipeline:
            patches.wrap(setup.pipeline.schedule, "step", self._around_schedule)
        if setup.deepspeed:  # `Steps` sets it for each micro-batch.
            patches.set(setup.deepspeed, "_is_gradient_accumulation_boundary", None)

    def _around_schedule(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.clean_up_after_break()
        if not self.engine.is_evaluating:
            self.training_begins()
        return self.steps.around_schedule(step, *args, **kwargs)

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
            self.resumed = self._resuming.load(found, self.plan, self.patches)
        manager.check_room(self.resumed.run["clock"]["step"] if self.resumed else 0)
