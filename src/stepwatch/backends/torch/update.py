"""The only code that changes a torch update: unscaling, clipping, skips and the learning rate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.backends.torch import precision, weights, wrappers
from stepwatch.backends.torch.gradients import Gradients, elements
from stepwatch.backends.torch.reruns import TorchReruns
from stepwatch.engine.engine import Engine
from stepwatch.utils.errors import ConfigError


class TorchLearningRates:
    """Reads the learning rates, and applies a factor to them only during the optimizer's step.

    Most schedulers compute the next learning rate from the current one, and would compound it.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._factor = 1.0
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    def current(self) -> list[Any]:
        rates = [group.get("lr") for group in self._groups()]
        if self._factor == 1:
            return rates
        return [None if rate is None else rate * self._factor for rate in rates]

    def scale(self, factor: float) -> None:
        if not 0 <= factor < math.inf:
            raise ConfigError(f"a learning rate factor must be finite and 0 or more, got {factor}")
        self._factor = factor

    def apply_factor(self) -> None:
        if self._factor != 1:
            for group, rate in zip(self._groups(), self.current(), strict=True):
                if rate is not None:
                    self._scheduled.append((group, group["lr"]))
                    group["lr"] = rate

    def remove_factor(self) -> None:
        while self._scheduled:
            group, rate = self._scheduled.pop()
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


class TorchUpdate:
    """Controls the optimizers' update, in a trainer that lets stepwatch do so.

    An adapter calls these methods in order, at the matching points in its trainer: `prepare`,
    `clip` if the trainer clips, `before_optimizer` and `after_optimizer`. In the plain loop,
    `step_optimizers` replaces the last two. Where stepwatch can only observe the update, this
    object does not exist, and the adapter only calls `Engine.gradients_ready`.
    """

    def __init__(
        self,
        engine: Engine,
        gradients: Gradients,
        rates: TorchLearningRates,
        optimizers: Sequence[Optimizer],
        scaler: Any,
        reruns: TorchReruns,
    ) -> None:
        self._engine = engine
        self._reruns = reruns
        self._gradients = gradients
        self._rates = rates
        self._optimizers = optimizers
        self._scaler = scaler
        self._scaled: list[Optimizer] = []
        """Chosen before the hooks run, since one of them may clear the gradients."""
        self._may_be_edited = engine.hooks.may_edit_measured_gradients

    def prepare(
        self,
        *,
        clip_norm: float | None,
        shares_norm: bool,
        unscale: Callable[[], object] | None = None,
        loss_divisor: int = 1,
        ends_epoch: bool = False,
        train_again: Callable[[Any, Any], object] | None = None,
    ) -> None:
        """Unscale and measure the reduced gradients, and have the ranks agree to apply or skip.

        Further calls in the same step do nothing.

        Args:
            clip_norm: The trainer's clipping limit: infinite for no clipping, `None` if unknown.
            shares_norm: Whether the trainer would call `clip_grad_norm_` on exactly the measured
                parameters.
            unscale: The trainer's way to unscale. By default the scaler's own.
            loss_divisor: As in `Engine.gradients_ready`.
            ends_epoch: As in `Engine.gradients_ready`.
            train_again: Runs the forward and backward pass of a micro-batch that `reruns.keep` was
                given. Without it, a requested rerun leaves `Engine.applies` at `None`: the caller
                then goes through `reruns.batches()`, and calls this method again.
        """
        engine, reruns = self._engine, self._reruns
        while engine.applies is None:
            reruns.refill_gradients()
            self._scaled = self._scaled_optimizers()
            scale = self._loss_scale()
            trainer_unscales = scale is None
            if scale is not None:
                (unscale or self.unscale)()
                scale = self._loss_scale()
            self._gradients.expect(clip_norm=clip_norm, loss_scale=scale, is_shared=shares_norm)
            if reruns.is_on:
                engine.measure(loss_divisor)
            if not reruns.is_requested:
                reruns.end_step()
                engine.gradients_ready(loss_divisor=loss_divisor, ends_epoch=ends_epoch)
                return
            reruns.clear_gradients()
            for optimizer in self._scaled:
                precision.forget_unscaling(self._scaler, optimizer)
            engine.begin_rerun()
            if train_again is None:
                return
            reruns.replay(train_again)
            if trainer_unscales:
                self.unscale()

    def expect_edits(self) -> None:
        """Say that the trainer has hooks of its own between `prepare` and `clip`."""
        self._may_be_edited = True

    def unscale(self) -> None:
        for optimizer in self._scaled:
            if precision.pending_scale(self._scaler, optimizer) is not None:
                self._scaler.unscale_(optimizer)

    @property
    def shared_norm(self) -> Tensor | None:
        """The total norm, if a trainer that does not clip can log it instead of measuring."""
        return None if self._may_be_edited else self._gradients.exact_total()

    def clip(self, max_norm: float, trainers_clip: Callable[[], Any] | None = None) -> Any:
        """Clip bit for bit as a run without stepwatch would.

        If the norm already measured would not give the same bits, `trainers_clip` does the
        clipping.

        Returns:
            The norm before clipping, or what `trainers_clip` returns. `None` if neither was used.
        """
        self._gradients.before_clipping(max_norm, may_be_edited=self._may_be_edited)
        total = self._gradients.exact_total()
        if total is None:
            return trainers_clip() if trainers_clip else self._clip_any_layout(max_norm)
        vitals = None if self._may_be_edited else self._engine.run.update.vitals
        known = vitals.grad_norm if vitals else None
        # Well under the limit, torch would multiply every gradient by exactly 1.
        if not (known is not None and known + 1e-6 < 0.999 * max_norm):
            with torch.no_grad():
                torch._foreach_mul_(self._grads(), (max_norm / (total + 1e-6)).clamp_(max=1.0))
        return total

    def before_optimizer(self) -> None:
        """Carry out a skip, and put the learning rate factor into the optimizers."""
        if not self._engine.applies:
            self._drop_gradients()
        self._rates.apply_factor()

    def after_optimizer(self) -> None:
        self._rates.remove_factor()
        self._engine.updated()

    def abandon_attempt(self) -> None:
        """Undo the learning rate factor, because the trainer is about to retry the update."""
        self._rates.remove_factor()

    def step_optimizers(self) -> None:
        self.before_optimizer()
        if self._engine.applies and precision.is_active(self._scaler):
            for optimizer in self._scaled:
                self._scaler.step(optimizer)
        elif self._engine.applies:
            for optimizer in self._optimizers:
                optimizer.step()
        self.after_optimizer()
        if self._scaled:
            self._scaler.update()

    def _scaled_optimizers(self) -> list[Optimizer]:
        """Return the optimizers with gradients, if a scaler is active. It cannot step others."""
        if not precision.is_active(self._scaler):
            return []
        return [each for each in self._optimizers if precision.has_gradients(each)]

    def _loss_scale(self) -> Tensor | None:
        scales = (precision.pending_scale(self._scaler, each) for each in self._scaled)
        return next((scale for scale in scales if scale is not None), None)

    def _drop_gradients(self) -> None:
        """Set the gradients to `None`. With zeros, momentum and weight decay would still act."""
        self.unscale()  # A scaler refuses to step an optimizer that it has not checked.
        for optimizer in self._optimizers:
            if self._engine.run.update.spares_loss_scale:
                precision.forget_overflow(self._scaler, optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def _grads(self) -> list[Tensor]:
        tensors = self._gradients.parameters.tensors
        return [grad for each in tensors if (grad := each.grad) is not None]

    def _clip_any_layout(self, max_norm: float) -> None:
        """Clip with torch where it can, and otherwise with our own norm."""
        gradients, grads = self._gradients, self._grads()
        model = gradients.parameters.model
        if fsdp1 := list(filter(wrappers.is_fsdp1, wrappers.layers(model))):
            fsdp1[0].clip_grad_norm_(max_norm)
        elif not gradients.fsdp1_shards and _torch_can_clip(grads):
            torch.nn.utils.clip_grad_norm_(gradients.parameters.tensors, max_norm)
        elif norm := gradients.current_norm(self._engine.run.ranks, is_stale=self._may_be_edited):
            factor = (max_norm / (norm.total + 1e-6)).clamp(max=1.0)
            with torch.no_grad():
                for grad in grads:
                    _multiply(grad, factor)


def _torch_can_clip(grads: Sequence[Any]) -> bool:
    meshes = {grad.device_mesh if wrappers.is_dtensor(grad) else None for grad in grads}
    return len(meshes) == 1 and all(
        grad.layout is torch.strided and grad.dtype.itemsize > 1 for grad in grads
    )


def _multiply(grad: Any, factor: Tensor) -> None:
    local = weights.local(grad)
    factor = factor.to(local.device)
    if local.dtype.itemsize == 1:
        local.copy_(local.float() * factor)
    else:
        (local._values() if local.is_sparse else elements(local)).mul_(factor)
