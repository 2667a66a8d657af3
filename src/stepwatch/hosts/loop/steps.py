"""The backward pass and the update in a plain loop."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.errors import StepwatchError


class Steps:
    """Runs backward, accumulation and the update, and reports each stage to the engine."""

    def __init__(self, engine: Engine, setup: Setup, backend: TorchBackend) -> None:
        self._engine = engine
        self._setup = setup
        self._backend = backend
        update = backend.control_updates(engine)
        assert update is not None
        self._update = update
        self.sync = GradientSync(setup.model)
        self.accumulated = 0
        """The number of `step` calls since the last update."""
        self.in_batch = self._was_trained_on = self.has_left_loop = False
        self._ends_epoch = False
        self._has_unreduced_gradients = self._is_to_rerun = self._rerun_ends_epoch = False
        self._prepare_next()

    @property
    def next_step_updates(self) -> bool:
        return self._ends_epoch or self.accumulated + 1 >= self._setup.accumulate

    def start_batch(self, batch: Any, *, ends_epoch: bool = False, is_late: bool = False) -> None:
        """Start a micro-batch. `is_late` means that its forward pass has already run."""
        self.end_batch()
        reruns = self._backend.reruns
        if is_late:
            reruns.refuse("the loop does not take one batch from watch.batches() for each step()")
            if self._is_to_rerun:
                self._abandon_rerun()
        if reruns.is_on and not self._engine.in_step:
            reruns.end_step()  # A `break` may have left a batch that no step was trained on.
        self.in_batch, self._was_trained_on = True, False
        self._ends_epoch = ends_epoch
        self._prepare_next()
        self._engine.start_batch(batch, after_forward=is_late)
        if not self._engine.is_rerunning:
            reruns.keep(batch, ends_epoch)

    def reruns(self) -> Iterator[Any]:
        """While the step is to be run again, start and yield each of its micro-batches."""
        while self._is_to_rerun:
            self._is_to_rerun, self.accumulated = False, 0
            for batch, ends_epoch in self._backend.reruns.batches():
                self.start_batch(batch, ends_epoch=ends_epoch)
                yield batch
                self.end_batch()
            if self._engine.is_rerunning and not self._is_to_rerun:
                self._ends_epoch = self._rerun_ends_epoch
                self.update()

    def end_batch(self) -> None:
        if self.in_batch:
            self.in_batch = False
            self._engine.end_batch(was_trained_on=self._was_trained_on)

    def clean_up_after_break(self) -> None:
        """Close the batch that a `break` left open.

        This waits for the user's next call, because a generator cannot tell `break` from an
        exception.
        """
        if self.has_left_loop:
            self.has_left_loop = False
            if self._engine.is_rerunning:
                self.end_batch()
                self._abandon_rerun()
            if self.in_batch and not self._was_trained_on:
                clock = self._engine.clock
                self._engine.seek(epoch=clock.epoch, batch_in_epoch=clock.batch_in_epoch - 1)
            self.end_batch()
            self._engine.cancel_empty_step()

    def backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        self._was_trained_on = True
        loss = self._engine.adjust_loss(loss)
        self._engine.add_loss(loss)
        self._backend.before_backward(self._engine, loss)
        if self._setup.accumulate > 1:
            loss = loss / self._setup.accumulate
        self._engine.stopwatch.enter("backward")
        self._setup.backward(loss, options)
        self._engine.stopwatch.enter("between")
        self._has_unreduced_gradients = self.sync.is_deferred

    def step(self) -> None:
        self._was_trained_on = True
        self.end_batch()
        updates = self.next_step_updates
        self.accumulated += 1
        if updates:
            self.update()
        self._prepare_next()

    def finish_epoch(self) -> Iterator[Any]:
        """Apply any gradients that are still accumulated, if the epoch's end came unannounced."""
        self.end_batch()
        if self.accumulated:
            self._ends_epoch = True
            self.update()
            yield from self.reruns()
        self._engine.cancel_empty_step()
        self._ends_epoch = False
        self._prepare_next()

    def update(self) -> None:
        engine, setup = self._engine, self._setup
        if self._has_unreduced_gradients:
            raise StepwatchError(
                "the gradients were never reduced across ranks, because the last micro-batch of "
                "this update had no watch.backward(). With accumulate > 1, every batch needs one."
            )
        self._update.prepare(
            clip_norm=setup.clip_norm or math.inf,
            shares_norm=setup.clip_norm is not None,
            loss_divisor=self.accumulated or 1,
            ends_epoch=self._ends_epoch,
        )
        if engine.applies is None:
            self._is_to_rerun, self._rerun_ends_epoch = True, self._ends_epoch
            return
        if engine.applies and setup.clip_norm is not None:
            self._update.clip(setup.clip_norm)
        self._update.step_optimizers()
        if engine.applies:
            self._advance_schedulers()
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._advance_schedulers()
        engine.mark("zero_grad")
        for optimizer in setup.optimizers:
            optimizer.zero_grad()
        if not engine.clock.step and any(
            p.grad is not None for p in self._backend.parameters.unoptimized
        ):
            engine.run.warn(
                "some parameters have gradients but are in none of Watch's optimizers, "
                "so Watch does not measure, clip or clear those gradients"
            )
        self.accumulated = 0
        self._ends_epoch = False
        engine.end_step()

    def _abandon_rerun(self) -> None:
        """The loop has gone on with part of the step's gradients, or with none."""
        self._engine.run.warn("the loop did not complete a rerun, so that step is skipped")
        self._engine.run.request_skip("its rerun was not completed", unanimous=True)
        self._backend.reruns.refuse("the loop did not complete a rerun")
        self._is_to_rerun = self._has_unreduced_gradients = False
        self.update()

    def _prepare_next(self) -> None:
        self.sync.defer(not self.next_step_updates)

    def _advance_schedulers(self) -> None:
        for scheduler in self._setup.schedulers:
            scheduler.step()


class GradientSync:
    """Turns gradient reduction off for all but the last micro-batch of an update.

    DDP decides in the forward pass whether to reduce, so this is set between micro-batches.
    """

    def __init__(self, model: nn.Module) -> None:
        self._reducers = list(_outermost_reducers(model))
        self._release = ExitStack()
        self.is_deferred = False

    @property
    def exists(self) -> bool:
        return bool(self._reducers)

    def defer(self, deferred: bool) -> None:
        if deferred == self.is_deferred or not self._reducers:
            return
        self.is_deferred = deferred
        if not deferred:
            self._release.close()
            return
        for module in self._reducers:
            if wrappers.is_fsdp2(module):
                module.set_requires_gradient_sync(False)
                self._release.callback(module.set_requires_gradient_sync, True)
            else:
                self._release.enter_context(module.no_sync())


def _outermost_reducers(module: nn.Module) -> Iterator[Any]:
    if wrappers.is_ddp(module) or wrappers.is_fsdp1(module) or wrappers.is_fsdp2(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_reducers(child)
