"""The micro-batches, backward passes and updates of a plain loop."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.zero.backend import ZeroBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.pipeline import batch_of
from stepwatch.hosts.loop.gradient_sync import GradientSync
from stepwatch.hosts.loop.optimizing import Optimizing
from stepwatch.hosts.loop.support import Setup
from stepwatch.hosts.loop.turns import Turns
from stepwatch.utils.errors import ConfigError, StepwatchError
from stepwatch.utils.patches import Patches

_MIXED = "pass optimizer= to every watch.backward() and watch.step() of a step, or to none"


class Steps:
    """Runs backward, accumulation and the update, and reports each stage to the engine."""

    def __init__(self, engine: Engine, setup: Setup, backend: TorchBackend) -> None:
        self._engine = engine
        self._setup = setup
        self._backend = backend
        update = backend.control_updates(engine)
        assert update is not None
        self._optimizing = Optimizing(engine, setup, update)
        self._turns: Turns | None = None
        self.sync = GradientSync(setup.model, setup.defer_reduction)
        self.accumulated = 0
        """The number of `step` calls since the last update."""
        self.in_batch = self._was_trained_on = self.has_left_loop = False
        self._ends_epoch = self._has_loss = self._is_loaders_batch = False
        self._has_unreduced_gradients = self._is_to_rerun = self._rerun_ends_epoch = False
        self._had_turn: set[int] = set()
        """The optimizers whose `step` has been called on this micro-batch."""
        self._next_batch: Any = None
        self._prepare_next()

    @property
    def next_step_updates(self) -> bool:
        return self._ends_epoch or self.accumulated + 1 >= self._setup.accumulate

    # Micro-batches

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
        self.in_batch, self._was_trained_on, self._had_turn = True, False, set()
        self._ends_epoch, self._is_loaders_batch = ends_epoch, not is_late
        self._prepare_next()
        if self._setup.accelerator:
            self._setup.accelerator.sync_gradients = self.next_step_updates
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

    def leave_batch(self) -> bool:
        """The loop's body is done with its batch. Return whether it has trained on it."""
        self.end_batch()
        self.end_turns()
        self._is_loaders_batch = False
        return self._was_trained_on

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
            self.leave_batch()
            self._engine.cancel_empty_step()

    def finish_epoch(self) -> Iterator[Any]:
        """Apply any gradients that are still accumulated, if the epoch's end came unannounced."""
        self.end_batch()
        if self._turns and self._turns.waiting:
            for index in self._turns.waiting:
                self._turns.update(index, ends_epoch=True)
            self.end_turns()
        if self.accumulated:
            self._ends_epoch = True
            self.update()
            yield from self.reruns()
        self._engine.cancel_empty_step()
        self._ends_epoch = False
        self._prepare_next()

    # Backward

    def backward(self, loss: Tensor, batch: Any, turn: int | None, options: dict[str, Any]) -> None:
        engine = self._engine
        if self._optimizing.is_in_closure:
            self._setup.backward(loss, options)
            return
        turns = self._turns_for(turn)
        starts_batch = not self.in_batch
        if turn is not None and not self.in_batch:
            is_next = not self._is_loaders_batch and (turn in self._had_turn or not engine.in_step)
            # The step cannot end now: a rollback would change what the backward pass needs.
            starts_batch, self._next_batch = is_next and not self._has_turns, batch
        if starts_batch:
            self.start_batch(batch, is_late=True)
        self._was_trained_on = True
        loss = engine.adjust_loss(loss)
        self._backend.before_backward(engine, loss)
        engine.stopwatch.enter("backward")
        if turns and turn is not None:
            turns.backward(turn, loss, options)
        else:
            self._has_loss = True
            engine.add_loss(loss)
            if self._setup.deepspeed:
                self._setup.deepspeed.set_gradient_accumulation_boundary(self.next_step_updates)
            self._setup.backward(loss, options)
        engine.stopwatch.enter("between")
        self._has_unreduced_gradients = self.sync.is_deferred
        if starts_batch:
            self.end_batch()

    def around_schedule(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A pipeline's schedule makes the forward and backward passes of a batch."""
        engine, stages = self._engine, self._setup.pipeline
        if not (stages and stages.is_training) or engine.is_evaluating:
            return step(*args, **kwargs)
        if not self.in_batch:
            self.start_batch(batch_of(args, kwargs), is_late=True)
        self._was_trained_on = True
        if engine.hooks.listens("on_loss"):
            engine.run.warn("on_loss is not called: the pipeline's schedule computes the loss")
        result, loss = stages.run(step, *args, **kwargs)
        if loss is not None:
            engine.add_loss(loss)
        return result

    # Updates

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Return whether the weights were updated, as `Engine.is_updated` does."""
        self._turns_for(None)
        self._was_trained_on = True
        if closure:
            self._step_with(closure)
        else:
            self.end_batch()
            updates = self.next_step_updates
            self.accumulated += 1
            if updates:
                self.update()
            elif self._setup.deepspeed:
                self._setup.deepspeed.step()
            else:
                self._optimizing.accumulates()
        self._prepare_next()
        return not self._engine.in_step and self._engine.is_updated

    def take_turn(self, index: int) -> bool:
        """Like `step`, for one optimizer. Without `batches()`, a step ends once all have."""
        engine, turns = self._engine, self._turns_for(index)
        assert turns is not None
        self._was_trained_on = True
        self.end_batch()
        is_again = self._has_turns and index in self._had_turn and not self._is_loaders_batch
        if is_again:
            has_rolled_back = self.end_turns()
            self.start_batch(self._next_batch, is_late=True)
            self._was_trained_on = True
            self.end_batch()
            if has_rolled_back:
                engine.run.request_skip("its gradients are from before a rollback", unanimous=True)
        self._had_turn.add(index)
        if not turns.is_due(index, ends_epoch=self._ends_epoch):
            return False
        turns.update(index, ends_epoch=self._ends_epoch)
        has_changed = engine.has_changed_weights
        have_stepped = {each.optimizer for each in engine.run.update.turns}
        if len(have_stepped) == len(self._setup.optimizers) and not self._is_loaders_batch:
            self.end_turns()
        return has_changed

    def end_turns(self) -> bool:
        """End a step in which optimizers have taken turns. Return whether the run rolled back."""
        if not (self._turns and self._has_turns):
            return False
        self._turns.update_scale()
        self._next_batch = None
        return self._engine.end_step()

    def update(self) -> None:
        optimizing = self._optimizing
        if self._has_unreduced_gradients:
            raise StepwatchError(
                "the gradients were never reduced across ranks, because the last micro-batch of "
                "this update had no watch.backward(). With accumulate > 1, every batch needs one."
            )
        if isinstance(self._backend, ZeroBackend):
            self._update_in_deepspeed(self._backend)
        elif (
            optimizing.decide(loss_divisor=self.accumulated or 1, ends_epoch=self._ends_epoch)
            is None
        ):
            self._is_to_rerun, self._rerun_ends_epoch = True, self._ends_epoch
            return
        else:
            optimizing.step()
            optimizing.update.update_scale()
        self._end_step()

    @property
    def _has_turns(self) -> bool:
        return self._engine.in_step and bool(self._engine.run.update.turns)

    def _turns_for(self, turn: int | None) -> Turns | None:
        if turn is None:
            if self._turns and (self._has_turns or self._turns.has_gradients):
                raise ConfigError(_MIXED)
            if self._turns:
                self._optimizing.update.take_over()
            return None
        if self._has_loss:
            raise ConfigError(_MIXED)
        if self._turns is None:
            self._turns = Turns(self._engine, self._setup, self._backend)
            self._prepare_next()
        return self._turns

    def _update_in_deepspeed(self, backend: ZeroBackend) -> None:
        def around(step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            backend.step(
                self._engine,
                self._optimizing.update,
                partial(step, *args, **kwargs),
                loss_divisor=self.accumulated,
                ends_epoch=self._ends_epoch,
            )

        patches = Patches()
        patches.wrap(backend.zero.optimizer, "step", around)
        try:
            backend.zero.engine.step()
        finally:
            patches.undo()
        if not (self._has_loss and self._engine.applies is not None):
            raise StepwatchError("under DeepSpeed, every batch needs a watch.backward()")
        if not backend.zero.optimizer.overflow:
            self._optimizing.advance_schedulers()

    def _step_with(self, closure: Callable[[], Any]) -> None:
        setup, engine = self._setup, self._engine
        if len(setup.optimizers) > 1 or setup.scaler or setup.accumulate > 1 or setup.deepspeed:
            raise ConfigError(
                "watch.step(closure) works with one optimizer, no scaler and no accumulation"
            )

        def decide(loss: Any = None) -> bool:
            self._backend.reruns.refuse("the optimizer takes a closure")
            self.end_batch()
            if not self._has_loss and isinstance(loss, Tensor):
                engine.add_loss(loss)  # The closure has called `backward` itself.
            return bool(self._optimizing.decide(ends_epoch=self._ends_epoch))

        has_gradients = self._has_loss
        if has_gradients:
            decide()
        self._optimizing.step_with(closure, None if has_gradients else decide)
        self._end_step()

    def _end_step(self) -> None:
        engine = self._engine
        if not engine.clock.step and any(
            p.grad is not None for p in self._backend.parameters.unoptimized
        ):
            engine.run.warn(
                "some parameters have gradients but are in none of Watch's optimizers, "
                "so Watch does not measure, clip or clear those gradients"
            )
        self.accumulated = 0
        self._ends_epoch = self._has_loss = False
        engine.end_step()

    def _abandon_rerun(self) -> None:
        """The loop has gone on with part of the step's gradients, or with none."""
        self._engine.run.warn("the loop did not complete a rerun, so that step is skipped")
        self._engine.run.request_skip("its rerun was not completed", unanimous=True)
        self._backend.reruns.refuse("the loop did not complete a rerun")
        self._is_to_rerun = self._has_unreduced_gradients = False
        self.update()

    def _prepare_next(self) -> None:
        """In turns, a wrapper could not tell whose gradients it holds back, so it reduces all."""
        self.sync.defer(not (self.next_step_updates or self._turns))
