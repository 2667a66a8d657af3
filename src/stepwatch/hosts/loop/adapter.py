"""A `Watch` that has started: its engine, its stepper and its checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Capability
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.backend import TorchParts
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import CUT_EVALUATION, DataPosition
from stepwatch.checkpoint.manager import Checkpointer
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.hosts.common.checkpoint import read_rank_state
from stepwatch.hosts.loop.checkpoint import HOST, LoopSource
from stepwatch.hosts.loop.steps import Stepper
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.messages import INEXACT

OWN_COUNTERS = (
    "this loop keeps its own place, which a resume cannot restore. "
    "Start it from watch.clock.epoch or watch.clock.step, or give batches() the run's total."
)


def lacks(setup: Setup) -> dict[Capability, str]:
    if any(map(wrappers.is_fsdp1, setup.model.modules())):
        return {
            "checkpoints": "stepwatch cannot save a model under FSDP1; use fully_shard",
            "layers": "FSDP1 flattens the layers' weights; use fully_shard",
        }
    return {}


class Running:
    """Building it resumes, from the user's `loaded` state or else from the newest checkpoint."""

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
        self._parts = parts = TorchParts(
            setup.model,
            setup.optimizers,
            scaler=setup.scaler,
            cover="optimized",
            accumulates=setup.accumulate > 1,
            data_parallel_size=data_parallel_size,
        )
        self.position: DataPosition | None = None
        self.saves_in_batches = False
        self._checkpointer = None if lacks(setup) else Checkpointer(plan, parts.ranks)
        host = parts.host(
            HOST, lacks=lacks(setup), checkpoints=self._checkpointer, extras=setup.state
        )
        with ExitStack() as on_failure:
            if self._checkpointer:
                on_failure.callback(self._checkpointer.close)
            self.resumed = self._own_part(loaded) if loaded else None
            """This rank's saved state, until `batches()` has gone back to its place in the data."""
            if self._checkpointer:
                self._resume(self._checkpointer)
            self.engine = Engine(plan, host, clock, self.resumed and self.resumed["run"])
            on_failure.push(lambda kind, error, traceback: self.engine.close(error))
            self.stepper = Stepper(self.engine, setup, parts)
            if self._checkpointer:
                self._checkpointer.start(
                    self.engine, LoopSource(setup, parts.ranks, self.rank_state)
                )
            if self.resumed:
                self.engine.mark("checkpoint load", "checkpoint")
            self.engine.start_stage("train")
            if self.resumed:
                self.restore_rng(self.resumed)
                if self.resumed["in_evaluation"]:
                    self.engine.run.warn(f"{INEXACT}: {CUT_EVALUATION}")
            on_failure.pop_all()

    def rank_state(self) -> dict[str, Any]:
        return {
            "run": self.engine.state_dict(),
            "rank": self.engine.run.rank,
            "in_evaluation": self.engine.is_evaluating,
            "rng": rng.capture(self._parts.device),
            "data": self.position.state_dict() if self.position else None,
            "length": self.engine.clock.batches_per_epoch,
        }

    def restore_rng(self, state: Mapping[str, Any]) -> None:
        if state["rng"]:
            rng.restore(state["rng"], self._parts.device)

    def step(self) -> None:
        self.stepper.step()
        checkpointer = self._checkpointer
        if checkpointer is None or self.engine.in_step:
            return
        if not self.saves_in_batches:
            if self.resumed is not None and checkpointer.resumed:
                self.engine.run.warn(OWN_COUNTERS)
            total = self.engine.clock.total_steps
            self.save_point(final=total is not None and self.engine.clock.step >= total)
        elif checkpointer.note_due():
            checkpointer.mark_weights()

    def save_point(self, *, final: bool = False) -> None:
        if self._checkpointer and not self.engine.in_step:
            self._checkpointer.save_point(final=final)

    def tidy_after_break(self) -> None:
        if self.stepper.has_left_loop:
            self.saves_in_batches = False
            self.stepper.tidy_after_break()

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[None]:
        with self.engine.stage(stage), ExitStack() as hooks:
            is_alone = self.engine.run.world_size == 1
            if is_alone and self._checkpointer and self._checkpointer.interrupts_evaluation:
                hooks.enter_context(self._setup.model.register_forward_hook(self._after_forward))
            yield
        if not self.saves_in_batches:
            self.save_point()

    def close(self, error: BaseException | None) -> None:
        try:
            if error is None and not self.engine.closed and self._parts.ranks.is_connected:
                self.tidy_after_break()
                if self._checkpointer:
                    self._checkpointer.save_point(final=True)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.stepper.reduction.hold(False)
            self.engine.close(error)

    def _after_forward(self, *_: Any) -> None:
        """Stands in for a batch's end, in an evaluation that does without `batches()`."""
        if not torch.compiler.is_compiling() and not self.engine.in_evaluation_batch:
            self.engine.start_batch(None)
            self.engine.end_batch()

    def _own_part(self, loaded: Mapping[str, Any]) -> dict[str, Any]:
        """A state that one rank saved for all must not give them all its generators."""
        if loaded["rank"] == self._parts.ranks.rank:
            return dict(loaded)
        return {
            **loaded,
            "rng": None,
            "data": loaded["data"] and {**loaded["data"], "loaders": None},
        }

    def _resume(self, checkpointer: Checkpointer) -> None:
        found = checkpointer.find_resume(searches=self.resumed is None)
        if found:
            from stepwatch.hosts.loop import saved_objects

            model = self._setup.model
            found.check_model(HOST, weights.shapes(model))
            self.resumed = read_rank_state(found, self._parts.ranks)
            saved_objects.restore(self._setup, found.folder)
            buffers = self.resumed.get("buffers", {})
            for name, buffer in model.named_buffers():
                if name in buffers and buffers[name].shape == weights.local(buffer).shape:
                    weights.local(buffer).copy_(buffers[name])
        checkpointer.check_room(self.resumed["run"]["clock"]["step"] if self.resumed else 0)
