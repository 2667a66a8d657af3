"""Translates one `Trainer.train()` into the engine's events."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from transformers import Trainer

from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.backends.torch.zero.backend import ZeroBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.prepared import stop_autocast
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
        self._was_replaced = self._in_batch = self._awaits_clipping = False

        patches.wrap(trainer, "get_batch_samples", self._around_fetch)
        patches.wrap(trainer, "training_step", self._around_training_step)
        patches.wrap(trainer.callback_handler, "on_pre_optimizer_step", self._around_hooks)
        if engine.run.host.objective == "reinforcement":
            patches.wrap(trainer, internals.PREPARE_INPUTS, self._around_rollouts)
        accelerator, update = trainer.accelerator, self._update
        self._has_stock_clipping = "clip_grad_norm_" not in vars(accelerator) and all(
            getattr(type(trainer), name, None) is getattr(Trainer, name, None)
            for name in internals.BEFORE_CLIPPING
        )
        if update:
            patches.wrap(accelerator, "backward", self._around_backward)
        if update and isinstance(backend, ZeroBackend):
            self._update = None  # DeepSpeed makes the whole update inside the last `backward`.
            patches.wrap(
                backend.zero.optimizer, "step", partial(self._around_zero, backend, update)
            )
        elif update:
            patches.wrap(accelerator, "unscale_gradients", self._around_unscale)
            if self._has_stock_clipping:
                patches.wrap(accelerator, "clip_grad_norm_", partial(self._around_clip, update))
        backend.precision.when_switched_off(lambda: stop_autocast(trainer.model, patches))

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

    def _around_hooks(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._awaits_clipping = False  # A callback may clip some parameters, or edited gradients.
        return call(*args, **kwargs)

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
        self._losses, self._was_replaced, self._in_batch = [], False, True
        engine.start_batch(inputs)
        if self._backend.reruns.is_on and not engine.is_rerunning:
            syncs = self._trainer.accelerator.sync_gradients
            self._backend.reruns.keep(inputs, (training_step, model, args, kwargs, syncs))
        engine.weigh_loss(self._local_weight)
        returned = training_step(model, inputs, *args, **kwargs)
        if self._update and not self._losses and engine.hooks.listens("on_loss"):
            engine.run.warn("on_loss is not called: training_step bypasses accelerator.backward")
        self._end_batch(self._losses or [returned])
        returned = sum(self._losses) if self._was_replaced else returned
        if self._update and self._trainer.accelerator.sync_gradients and not engine.is_rerunning:
            self._gradients_ready()  # No hook runs between here and the trainer's clipping.
            self._awaits_clipping = True
        return returned

    def _around_rollouts(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loader yields prompts, and the trainer makes its micro-batch of their completions."""
        prepared = prepare(*args, **kwargs)
        if self._in_batch:
            self._engine.count_prepared(prepared)
        return prepared

    def _end_batch(self, losses: list[Tensor]) -> None:
        if self._in_batch:
            self._in_batch = False
            for loss in losses:
                self._engine.add_loss(loss)
            self._engine.end_batch()

    def _around_zero(
        self, backend: ZeroBackend, update: TorchUpdate, step: Callable[[], Any]
    ) -> None:
        self._end_batch(self._losses)
        backend.step(self._engine, update, step, ends_epoch=self._ends_epoch)

    def _train_again(self, inputs: Any, details: Any) -> None:
        training_step, model, args, kwargs, syncs = details
        self._trainer.accelerator.sync_gradients = syncs
        self._around_training_step(training_step, model, inputs, *args, **kwargs)

    def _around_backward(self, backward: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        """Capture the loss here, where it is always the micro-batch's share of the update."""
        divisor = self._trainer.accelerator.gradient_accumulation_steps
        if isinstance(self._backend, ZeroBackend):
            divides = kwargs.get("scale_wrt_gas", True)
            divisor = self._backend.zero.engine.gradient_accumulation_steps() if divides else 1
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
        """A scaler refuses to unscale twice, and stepwatch may have done it already."""
        if self._engine.applies is None:
            unscale(*args, **kwargs)
        elif self._update:
            self._update.unscale()

    def _around_clip(
        self,
        update: TorchUpdate,
        clip: Callable[..., Any],
        parameters: Any,
        max_norm: float,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """With an infinite limit, the trainer only wants the norm for its log."""
        original = partial(clip, parameters, max_norm, *args, **kwargs)
        is_trainers, self._awaits_clipping = self._awaits_clipping, False
        if not is_trainers:
            return original()
        if max_norm != math.inf:
            return update.clip(max_norm, original)
        return original() if (norm := update.shared_norm) is None else norm

    @property
    def _ends_epoch(self) -> bool:
        clock = self._engine.clock
        return clock.batch_in_epoch == clock.batches_per_epoch

    def _gradients_ready(self) -> None:
        """Prepare the update. Several wrappers call this, and only a step's first call counts."""
        if self._engine.applies is not None:
            return
        ends_epoch, limit = self._ends_epoch, self._trainer.args.max_grad_norm or 0
        if self._update is None:
            self._engine.gradients_ready(ends_epoch=ends_epoch)
            return
        unscale = self._trainer.accelerator.unscale_gradients
        always_measures = hasattr(self._trainer, internals.MEASURE)
        self._update.prepare(
            clip_norm=math.inf if limit <= 0 else limit if self._has_stock_clipping else None,
            shares_norm=self._has_stock_clipping and self._backend.parameters.are_the_models,
            unscale=unscale if limit > 0 or always_measures else self._update.unscale_if_looked_at,
            ends_epoch=ends_epoch,
            train_again=self._train_again,
        )
