"""Translates one `Trainer.train()` into the engine's events."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers import Trainer

from stepwatch.backends.torch import precision, wrappers
from stepwatch.backends.torch.backend import TorchParts
from stepwatch.engine.engine import Engine
from stepwatch.hosts.huggingface import internals
from stepwatch.utils.patches import Patches

_END = object()


class Steps:
    """Wraps the trainer where it has no hook: for batch, loss, and gradients before clipping."""

    def __init__(self, trainer: Any, engine: Engine, parts: TorchParts, patches: Patches) -> None:
        self._trainer = trainer
        self._engine = engine
        self._parts = parts
        self._sees_updates = "updates" not in engine.run.host.lacks
        self._micro_batches = 1
        self._local_weight: Tensor | float = 1.0
        self._losses: list[Tensor] = []
        self._was_replaced = False
        self._applies: bool | None = None
        """`None` until this step's gradients are ready."""

        patches.wrap(trainer, "get_batch_samples", self._around_fetch)
        patches.wrap(trainer, "training_step", self._around_training_step)
        if self._sees_updates:
            patches.wrap(trainer.accelerator, "backward", self._around_backward)
            patches.wrap(trainer.accelerator, "unscale_gradients", self._around_unscale)
            patches.wrap(trainer, internals.CLIP, self._around_clip)
            patches.wrap(trainer, internals.MEASURE, self._around_measure)
        parts.precision.when_switched_off(lambda: _unwrap_autocast(trainer.model, patches))
        self._takes_norm_as_usual = all(
            getattr(type(trainer), name) is getattr(Trainer, name)
            for name in (internals.CLIP, internals.MEASURE)
        ) and "clip_grad_norm_" not in vars(trainer.accelerator)

    @property
    def _can_share_norm(self) -> bool:
        return self._takes_norm_as_usual and self._parts.parameters.are_the_models

    def before_optimizer(self) -> None:
        self._gradients_ready()
        if not self._sees_updates:
            return
        if not self._applies:
            precision.drop_gradients(
                self._trainer.accelerator.scaler,
                self._parts.optimizers[0],
                spares_scale=self._engine.run.update.spares_loss_scale,
            )
        self._parts.learning_rates.apply_factor()

    def after_optimizer(self) -> None:
        self._parts.learning_rates.remove_factor()
        self._engine.updated()

    def end(self) -> None:
        self._gradients_ready()
        self._applies = None
        self._engine.mark("zero_grad")
        self._engine.end_step()

    def _around_fetch(
        self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        def timed() -> Iterator[Any]:
            while (batch := self._engine.fetch(batches, _END)) is not _END:
                # The trainer may go on to count all ranks' labels, and so wait for the slowest.
                self._engine.stopwatch.enter("sync")
                yield batch

        self._local_weight, counting = 1.0, Patches()
        if self._engine.run.world_size > 1:
            counting.wrap(self._trainer.accelerator, "gather", self._around_label_count)
        try:
            fetched = fetch(timed(), *args, **kwargs)
        finally:
            counting.undo()
        self._micro_batches = len(fetched[0])
        return fetched

    def _around_label_count(self, gather: Callable[..., Any], own: Any) -> Any:
        counts = gather(own)
        if isinstance(own, Tensor) and own.dim() == 0:
            self._local_weight = own / counts.float().mean()
        return counts

    def _around_training_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        engine = self._engine
        self._losses, self._was_replaced = [], False
        engine.start_batch(inputs)
        engine.run.update.local_weight = self._local_weight
        returned = training_step(model, inputs, *args, **kwargs)
        if self._sees_updates and not self._losses and engine.hooks.listens("on_loss"):
            engine.run.warn("on_loss is not called: training_step bypasses accelerator.backward")
        for loss in self._losses or [returned]:
            engine.add_loss(loss)
        engine.end_batch()
        return sum(self._losses) if self._was_replaced else returned

    def _around_backward(self, backward: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        """Here a loss is the micro-batch's share of the update, however the model computes it."""
        divisor = self._trainer.accelerator.gradient_accumulation_steps
        if self._engine.hooks.listens("on_loss"):
            whole = loss * (self._micro_batches / divisor)
            replacement = self._engine.adjust_loss(whole)
            if replacement is not whole:
                loss, self._was_replaced = replacement * (divisor / self._micro_batches), True
        self._losses.append(loss.detach() if divisor == 1 else loss.detach() / divisor)
        self._engine.stopwatch.enter("backward")
        return backward(loss, **kwargs)

    def _around_unscale(self, unscale: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """We unscale before the trainer does, and a scaler refuses a second time."""
        if self._applies is None:
            unscale(*args, **kwargs)

    def _around_clip(self, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        total = self._gradients_ready()
        if total is None:
            return clip(*args, **kwargs)
        limit = self._trainer.args.max_grad_norm
        self._parts.statistics.clip_by_shared_norm(limit, self._engine.run.update.vitals)
        return total

    def _around_measure(
        self, measure: Callable[..., Any], model: Any, grad_norm: Any = None
    ) -> Any:
        total = self._gradients_ready()
        return measure(model, grad_norm=total if grad_norm is None else grad_norm)

    def _gradients_ready(self) -> Tensor | None:
        """Tell the engine, once a step. Returns the total norm if the trainer can use ours."""
        trainer, statistics, clock = self._trainer, self._parts.statistics, self._engine.clock
        if self._applies is None:
            if self._sees_updates:
                optimizer, loss_scaler = self._parts.optimizers[0], trainer.accelerator.scaler
                if precision.pending_scale(loss_scaler, optimizer) is not None:
                    trainer.accelerator.unscale_gradients()
                statistics.loss_scale = precision.pending_scale(loss_scaler, optimizer)
                statistics.host_takes_norm = self._can_share_norm
                limit = trainer.args.max_grad_norm
                is_known = self._takes_norm_as_usual and statistics.loss_scale is None
                statistics.clip_norm = math.inf if limit <= 0 else limit if is_known else None
            ends_epoch = clock.batch_in_epoch == clock.batches_per_epoch
            self._applies = self._engine.gradients_ready(ends_epoch=ends_epoch)
        return statistics.exact_total() if self._can_share_norm else None


def _unwrap_autocast(model: Any, patches: Patches) -> None:
    """Accelerate puts autocast inside the model's `forward`."""
    for module in wrappers.layers(model):
        if "_original_forward" in vars(module):
            patches.set(module, "forward", module._original_forward)
