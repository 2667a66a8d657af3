"""Translates one `Trainer.train()` into the engine's events."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Trainer

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.engine.engine import Engine
from stepwatch.hosts.huggingface import internals
from stepwatch.utils.patches import Patches

_END = object()


class Steps:
    """Wraps the trainer's methods, as no hook shows the batch, the loss or unclipped gradients."""

    def __init__(
        self, trainer: Any, engine: Engine, backend: TorchBackend, patches: Patches
    ) -> None:
        self._trainer = trainer
        self._engine = engine
        self._backend = backend
        self._update = backend.control_updates(engine)
        self._micro_batches = 1
        self._local_weight: Tensor | float = 1.0
        self._losses: list[Tensor] = []
        self._was_replaced = False

        patches.wrap(trainer, "get_batch_samples", self._around_fetch)
        patches.wrap(trainer, "training_step", self._around_training_step)
        if update := self._update:
            patches.wrap(trainer.accelerator, "backward", self._around_backward)
            patches.wrap(trainer.accelerator, "unscale_gradients", self._around_unscale)
            patches.wrap(trainer, internals.CLIP, partial(self._around_clip, update))
            patches.wrap(trainer, internals.MEASURE, partial(self._around_measure, update))
        backend.precision.when_switched_off(lambda: _unwrap_autocast(trainer.model, patches))
        self._has_stock_clipping = all(
            getattr(type(trainer), name) is getattr(Trainer, name)
            for name in (internals.CLIP, internals.MEASURE)
        ) and "clip_grad_norm_" not in vars(trainer.accelerator)

    def before_optimizer(self) -> None:
        self._gradients_ready()
        if self._update:
            self._update.before_optimizer()

    def after_optimizer(self) -> None:
        if self._update:
            self._update.after_optimizer()

    def end(self) -> None:
        self._gradients_ready()
        self._engine.mark("zero_grad")
        self._engine.end_step()

    def _around_fetch(
        self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        def timed() -> Iterator[Any]:
            while (batch := self._engine.fetch(batches, _END)) is not _END:
                # Next, the trainer may count all ranks' labels, which waits for the slowest rank.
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
        if self._backend.reruns.is_on and not engine.is_rerunning:
            syncs = self._trainer.accelerator.sync_gradients
            self._backend.reruns.keep(inputs, (training_step, model, args, kwargs, syncs))
        engine.weigh_loss(self._local_weight)
        returned = training_step(model, inputs, *args, **kwargs)
        if self._update and not self._losses and engine.hooks.listens("on_loss"):
            engine.run.warn("on_loss is not called: training_step bypasses accelerator.backward")
        for loss in self._losses or [returned]:
            engine.add_loss(loss)
        engine.end_batch()
        return sum(self._losses) if self._was_replaced else returned

    def _train_again(self, inputs: Any, details: Any) -> None:
        training_step, model, args, kwargs, syncs = details
        self._trainer.accelerator.sync_gradients = syncs
        self._around_training_step(training_step, model, inputs, *args, **kwargs)

    def _around_backward(self, backward: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        """Capture the loss here, where it is always the micro-batch's share of the update."""
        divisor = self._trainer.accelerator.gradient_accumulation_steps
        if self._engine.hooks.listens("on_loss"):
            whole = loss * (self._micro_batches / divisor)
            replacement = self._engine.adjust_loss(whole)
            if replacement is not whole:
                loss, self._was_replaced = replacement * (divisor / self._micro_batches), True
        self._losses.append(loss.detach() if divisor == 1 else loss.detach() / divisor)
        self._backend.before_backward(self._engine, loss)
        self._engine.stopwatch.enter("backward")
        return backward(loss, **kwargs)

    def _around_unscale(self, unscale: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Skip the trainer's unscaling after ours, since a scaler refuses to unscale twice."""
        if self._engine.applies is None:
            unscale(*args, **kwargs)

    def _around_clip(
        self, update: TorchUpdate, clip: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._gradients_ready()
        if not self._has_stock_clipping:
            return clip(*args, **kwargs)
        return update.clip(self._trainer.args.max_grad_norm, partial(clip, *args, **kwargs))

    def _around_measure(
        self, update: TorchUpdate, measure: Callable[..., Any], model: Any, grad_norm: Any = None
    ) -> Any:
        self._gradients_ready()
        return measure(model, grad_norm=update.shared_norm if grad_norm is None else grad_norm)

    def _gradients_ready(self) -> None:
        """Prepare the update. Several wrappers call this, and only a step's first call counts."""
        if self._engine.applies is not None:
            return
        clock, limit = self._engine.clock, self._trainer.args.max_grad_norm
        ends_epoch = clock.batch_in_epoch == clock.batches_per_epoch
        if self._update is None:
            self._engine.gradients_ready(ends_epoch=ends_epoch)
            return
        self._update.prepare(
            clip_norm=math.inf if limit <= 0 else limit if self._has_stock_clipping else None,
            shares_norm=self._has_stock_clipping and self._backend.parameters.are_the_models,
            unscale=self._trainer.accelerator.unscale_gradients,
            ends_epoch=ends_epoch,
            train_again=self._train_again,
        )


def _unwrap_autocast(model: Any, patches: Patches) -> None:
    """Accelerate puts autocast inside the model's `forward`."""
    for module in wrappers.layers(model):
        if "_original_forward" in vars(module):
            patches.set(module, "forward", module._original_forward)
