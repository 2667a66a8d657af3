"""Translates the training batches of one `Trainer.fit()` into the engine's events."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.samples import tokenizer_of
from stepwatch.hosts.lightning import internals, support
from stepwatch.hosts.lightning.manual import ManualUpdates
from stepwatch.utils.patches import Patches


class Steps:
    """Wraps Lightning's methods. Its hooks show a scaled loss, and gradients in no fixed order."""

    def __init__(
        self, trainer: Any, engine: Engine, backend: TorchBackend, patches: Patches
    ) -> None:
        self._trainer = trainer
        self._engine = engine
        self._backend = backend
        self._update = backend.control_updates(engine)
        self._losses = 0
        self._closure: tuple[Any, Any] | None = None
        self._in_epoch = self._in_batch = self._ends_epoch = False
        self._trainer_step = trainer.global_step
        self._fetch_started = 0.0

        module, plugin = trainer.lightning_module, trainer.precision_plugin
        patches.wrap(trainer.fit_loop.epoch_loop, internals.BEFORE_FETCH, self._before_fetch)
        patches.wrap(trainer.fit_loop.epoch_loop, internals.AFTER_FETCH, self._after_fetch)
        # The validation hooks do not cover the loader's set-up or other callbacks' work.
        patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._around_validation)
        self._manual = None
        if self._update and support.why_observed(trainer, module):
            self._update, self._manual = (
                None,
                ManualUpdates(engine, backend, patches, self._end_batch),
            )
        elif module.automatic_optimization:
            patches.wrap(trainer.strategy, "training_step", self._around_training_step)
        if hasattr(plugin, "autocast_context_manager"):
            backend.precision.when_switched_off(
                lambda: patches.wrap(
                    plugin, "autocast_context_manager", lambda _: contextlib.nullcontext()
                )
            )
        if internals.trains_in_workers(trainer):
            backend.layers.why_not_replaceable = (
                "Lightning copies the weights back from its workers"
            )
        self._has_stock_clipping = not _overrides(module, "configure_gradient_clipping")
        self._can_share_norm = self._has_stock_clipping and not any(
            _overrides(plugin, name, "Precision") for name in ("clip_grad_by_norm", "main_params")
        )
        backend.samples.loader = lambda: internals.only_train_loader(trainer)
        backend.samples.tokenizer = lambda: tokenizer_of(module, trainer.datamodule)
        if backend.reruns.is_on:
            loop = trainer.fit_loop.epoch_loop.automatic_optimization
            patches.wrap(loop, internals.MAKE_CLOSURE, self._around_make_closure)
        if update := self._update:
            hooked = [module, *trainer.callbacks]
            if any(_overrides(each, "on_before_optimizer_step") for each in hooked):
                update.expect_edits()
            for owner, name, around in (
                (plugin, internals.AFTER_CLOSURE, self._around_hooks_and_clipping),
                (plugin, "clip_grad_by_norm", self._around_clip),
                (trainer.strategy, "optimizer_step", self._around_optimizer_step),
            ):
                patches.wrap(owner, name, partial(around, update))

    def start_batch(self, batch: Any, index: int) -> None:
        trainer = self._trainer
        total = trainer.num_training_batches
        self._engine.seek(epoch=trainer.current_epoch, batch_in_epoch=index)
        if not math.isinf(total):
            self._engine.set_epoch_length(total)
        self._ends_epoch = index + 1 == total or trainer.is_last_batch
        if not self._in_epoch:
            # Not in `on_train_epoch_start`, which a run resumed mid-epoch does not get.
            self._in_epoch = True
            self._engine.start_epoch()
        self._in_batch = True
        self._engine.start_batch(batch)
        if self._manual:
            self._manual.batch_starts(ends_epoch=self._ends_epoch)

    def end_backward(self) -> None:
        if self._update:
            self._end_batch()

    def end_batch(self) -> bool:
        """End the micro-batch, and return whether it completed a step."""
        self._end_batch()
        before, self._trainer_step = self._trainer_step, self._trainer.global_step
        if not (self._manual and self._manual.batch_ends()):
            if self._trainer_step == before:
                return False
            self._engine.gradients_ready(
                loss_divisor=self._losses or 1, ends_epoch=self._ends_epoch
            )
        self._losses = 0
        self._engine.end_step()
        return True

    def end_epoch(self) -> None:
        trainer = self._trainer
        self._engine.stopwatch.enter("idle")
        is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        if self._in_epoch and (self._ends_epoch or not is_stopping):
            self._engine.end_epoch()
        self._in_epoch = False

    def _end_batch(self) -> None:
        if self._in_batch:
            self._in_batch = False
            self._engine.end_batch()

    def _before_fetch(self, original: Callable[[], None]) -> None:
        original()
        self._engine.stopwatch.enter("data")
        self._fetch_started = time.perf_counter()

    def _after_fetch(self, original: Callable[[], None]) -> None:
        self._engine.waited_for_data(time.perf_counter() - self._fetch_started)
        original()

    def _around_validation(self, validate: Callable[[], Any]) -> Any:
        with self._engine.stopwatch.paused("evaluation"):
            return validate()

    def _around_training_step(
        self, training_step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        closure, self._closure = self._closure, None
        if closure:  # Only now has Lightning told DDP whether to reduce this micro-batch.
            self._backend.reruns.keep(*closure)
        output = training_step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, torch.Tensor):
            return output
        adjusted = self._engine.adjust_loss(loss)
        self._engine.add_loss(adjusted)
        self._backend.before_backward(self._engine, adjusted)
        self._losses += not self._engine.is_rerunning
        if adjusted is loss:
            return output
        return {**output, "loss": adjusted} if isinstance(output, Mapping) else adjusted

    def _around_make_closure(self, make: Callable[..., Any], kwargs: Any, *args: Any) -> Any:
        self._closure = kwargs, (make, args)
        return make(kwargs, *args)

    def _train_again(self, kwargs: Any, details: Any) -> None:
        (make, args), silence = details, Patches()
        silence.wrap(self._trainer.lightning_module, "log", lambda *_, **__: None)
        self._engine.start_batch(kwargs.get("batch"))
        try:
            make(kwargs, *args)()
        finally:
            silence.undo()
        self._engine.end_batch()

    def _around_hooks_and_clipping(
        self, update: TorchUpdate, original: Callable[..., None], module: Any, optimizer: Any
    ) -> None:
        self.end_backward()
        clips = bool(self._trainer.gradient_clip_val)
        update.prepare(
            clip_norm=math.inf if self._has_stock_clipping and not clips else None,
            shares_norm=clips and self._can_share_norm,
            # A fused optimizer unscales inside its kernel. Doing it here can change the last bits,
            # so it is done only for a callback that looks at the gradients themselves.
            unscale=None if self._engine.hooks.listens("on_gradients") else lambda: None,
            loss_divisor=self._losses or 1,
            ends_epoch=self._ends_epoch,
            train_again=self._train_again,
        )
        original(module, optimizer)
        update.before_optimizer()

    def _around_clip(
        self, update: TorchUpdate, clip: Callable[..., None], optimizer: Any, clip_val: float
    ) -> None:
        update.clip(clip_val, partial(clip, optimizer, clip_val))

    def _around_optimizer_step(
        self, update: TorchUpdate, step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = step(*args, **kwargs)
        update.after_optimizer()
        return result


def _overrides(instance: Any, method: str, *bases: str) -> bool:
    """Whether user code overrides a method. Bases go by name, as Lightning has two packages."""
    owner = next(cls for cls in type(instance).__mro__ if method in vars(cls))
    is_lightnings = owner.__module__.startswith(
        ("lightning.", "pytorch_lightning.", "lightning_fabric.")
    )
    bases = bases or ("Callback", "ModelHooks", "LightningModule")
    return method in vars(instance) or not (is_lightnings and owner.__name__ in bases)
