"""Finds the micro-batches, steps and evaluations of a loop that announces none of them."""

from collections.abc import Callable
from typing import Any

from stepwatch.engine.engine import Engine
from stepwatch.hosts.observed.calls import ModelCalls
from stepwatch.hosts.observed.loader import FollowedLoader


class Steps:
    """A batch is the loader's latest, or else the model's inputs.

    Attributes:
        turns_in_a_step: The number of optimizers that may take a turn.
        before_step: Is called before each step's first backward pass.
        end_update: Ends an update in which only some of the optimizers have stepped.
    """

    def __init__(self, engine: Engine, calls: ModelCalls, loader: Any) -> None:
        self._engine, self._calls = engine, calls
        self.loader = None if loader is None else FollowedLoader(engine, loader, self.leave_batch)
        self.turns_in_a_step = 1
        self.before_step: Callable[[], None] = lambda: None
        self.end_update: Callable[[], None] = lambda: None
        self._batch: Any = None
        self._in_batch = self._is_paused = self._is_loaders_step = False
        calls.listener = self._model_is_called

    @property
    def is_training(self) -> bool:
        return not self._engine.is_evaluating

    @property
    def has_called_model(self) -> bool:
        return bool(self._calls.count)

    @property
    def ends_epoch(self) -> bool:
        return self.loader is not None and self.loader.ends_epoch

    def before_backward(self, *, starts_over: bool) -> None:
        engine, calls, loader = self._engine, self._calls, self.loader
        self.stop_evaluating()
        if not engine.in_step:
            self.before_step()
        has_turns = engine.in_step and bool(engine.run.update.turns)
        was_called, inputs = bool(calls.count) or not calls.has_seen_any, calls.take()
        is_loaders = False
        if loader and loader.has_new_batch:
            batch, is_loaders = loader.take(), loader.is_in_step
            self._batch = batch if is_loaders else inputs
        elif engine.in_step and (has_turns or self._is_loaders_step or not was_called):
            if has_turns or not starts_over:
                return  # Another loss of the same micro-batch.
            is_loaders = self._is_loaders_step
            engine.seek(epoch=engine.clock.epoch, batch_in_epoch=engine.clock.batch_in_epoch - 1)
        else:
            self._batch = inputs
            if loader:
                loader.is_in_step = False
        if starts_over:
            engine.forget_batches()
        self._in_batch, self._is_loaders_step = True, is_loaders
        engine.start_batch(self._batch, after_forward=True)

    def after_backward(self) -> None:
        if self._in_batch:
            self._in_batch = False
            self._engine.end_batch()

    def before_clipping(self) -> None:
        self.stop_evaluating()

    def before_update(self, optimizer: int | None) -> bool:
        engine = self._engine
        self.stop_evaluating()
        is_again = engine.in_step and any(e.optimizer == optimizer for e in engine.run.update.turns)
        if is_again and not self._is_loaders_step and self._end_step():
            engine.run.request_skip("its gradients are from before a rollback", unanimous=True)
        if not engine.in_step:
            self.before_step()
            engine.start_batch(self._calls.take(), after_forward=True)
            engine.end_batch()
        return optimizer is not None

    def after_update(self, optimizer: int | None) -> None:
        had_turn = {each.optimizer for each in self._engine.run.update.turns}
        if optimizer is None or (
            len(had_turn) == self.turns_in_a_step and not self._is_loaders_step
        ):
            self._end_step()

    def leave_batch(self) -> None:
        """The loop turns to something else, so a step in which optimizers took turns is over."""
        self.stop_evaluating()
        self.end_update()
        if self._engine.in_step and self._engine.run.update.turns:
            self._end_step()

    def stop_evaluating(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._engine.stopwatch.resume()

    def _end_step(self) -> bool:
        self._batch, self._is_loaders_step = None, False
        self._calls.take()  # A closure's passes belong to this step.
        return self._engine.end_step()

    def _model_is_called(self, inputs: Any, evaluates: bool) -> None:
        """An unannounced evaluation may run on one rank, so it is a pause and not a stage."""
        engine = self._engine
        if engine.is_evaluating:
            engine.start_batch(inputs)
            engine.end_batch()
        elif not evaluates:
            self.stop_evaluating()
        elif self._is_paused:
            engine.stopwatch.enter("evaluation")
        elif not engine.in_step or engine.run.update.turns:
            self._is_paused = True
            engine.stopwatch.pause("evaluation")
