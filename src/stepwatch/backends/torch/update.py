"""The only code that changes a torch update: unscaling, clipping, skips and the learning rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.backends.torch import device_skip, precision, weights, wrappers
from stepwatch.backends.torch.gradients import Gradients
from stepwatch.backends.torch.learning_rates import TorchLearningRates
from stepwatch.backends.torch.norms import elements
from stepwatch.backends.torch.precision import TorchPrecision
from stepwatch.backends.torch.reruns import TorchReruns
from stepwatch.backends.torch.shard_total import ShardTotal, alike_shards
from stepwatch.engine.engine import Engine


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
        mixed: TorchPrecision,
        reruns: TorchReruns,
        *,
        runs_ahead: bool = False,
        turn: int | None = None,
    ) -> None:
        """`turn` is the optimizer's index, if this object covers only one of several."""
        self.turn = turn
        self._device_skip = device_skip.FusedSkip(optimizers) if runs_ahead else None
        self._engine = engine
        self._reruns = reruns
        self.gradients = gradients
        self._rates = rates
        self._optimizers = optimizers
        self._precision = mixed
        self._scaled: list[Optimizer] = []
        """Chosen before the hooks run, since one of them may clear the gradients."""
        self._may_be_edited = engine.hooks.may_edit_measured_gradients
        self._shard_total = ShardTotal()
        self._clippable: tuple[object, bool] = None, False

    @property
    def _scaler(self) -> Any:
        return self._precision.scaler

    def begin_turn(self) -> None:
        """Call before `prepare` if the step may have other updates. `Engine.end_turn` follows."""
        self.take_over()
        self._device_skip = None
        self._reruns.refuse("a step has several updates")
        self._engine.begin_turn(self.turn)

    def take_over(self) -> None:
        """Make these optimizers' gradients the ones that the engine measures."""
        self._engine.run.host.statistics = self.gradients
        self._precision.stepping = self._optimizers

    def measure_ahead(self) -> None:
        """Measure the gradients now, because the loop may clip them before `prepare`."""
        self._scaled = self._scaled_optimizers()
        are_unscaled = {precision.pending_scale(self._scaler, e) is None for e in self._scaled}
        if len(are_unscaled) < 2:  # Otherwise no one factor describes them.
            self.gradients.measure_ahead(self._loss_scale())

    def has_changed_since_ahead(self) -> bool:
        self._scaled = self._scaled_optimizers()
        return self.gradients.has_changed(self._loss_scale())

    def prepare(
        self,
        *,
        clip_norm: float | None,
        shares_norm: bool,
        unscale: Callable[[], object] | None = None,
        loss_divisor: int = 1,
        ends_epoch: bool = False,
        train_again: Callable[[Any, Any], object] | None = None,
        may_be_late: bool = True,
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
            may_be_late: False if the caller needs the step's results, or waits for them anyway.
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
            self.gradients.expect(clip_norm=clip_norm, loss_scale=scale, is_shared=shares_norm)
            if reruns.is_on:
                engine.measure(loss_divisor)
            if not reruns.is_requested:
                reruns.end_step()
                is_free = self._device_skip and may_be_late and self._needs_no_results(clip_norm)
                engine.gradients_ready(
                    loss_divisor=loss_divisor,
                    ends_epoch=ends_epoch,
                    device=self._device_skip if is_free else None,
                )
                if not engine.applies:
                    self.gradients.take_for_clipping()
                return
            self.gradients.take_for_clipping()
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

    def unscale_if_looked_at(self) -> None:
        """A fused optimizer unscales inside its kernel. Doing it here can change the last bits."""
        if self._engine.hooks.listens("on_gradients"):
            self.unscale()

    @property
    def shared_norm(self) -> Tensor | None:
        """The total norm, if a trainer that does not clip can log it instead of measuring."""
        return None if self._may_be_edited else self.gradients.exact_total()

    def clip(self, max_norm: float, trainers_clip: Callable[[], Any] | None = None) -> Any:
        """Clip bit for bit as a run without stepwatch would.

        If the norm already measured would not give the same bits, `trainers_clip` does the
        clipping.

        Returns:
            The norm before clipping, or what `trainers_clip` returns. `None` if neither was used.
        """
        self.gradients.before_clipping(max_norm, may_be_edited=self._may_be_edited)
        total, grads = self.gradients.exact_total(), self.gradients.take_for_clipping()
        if total is None:
            return trainers_clip() if trainers_clip else self._clip_any_layout(max_norm)
        vitals = None if self._may_be_edited else self._engine.run.update.vitals
        known = vitals.grad_norm if vitals else None
        # Well under the limit, torch would multiply every gradient by exactly 1.
        if not (known is not None and known + 1e-6 < 0.999 * max_norm):
            self.multiply(grads or self._grads(), max_norm, total)
        return total

    def multiply(self, grads: list[Tensor], max_norm: float, total: Tensor) -> None:
        """Do the arithmetic of `clip_grad_norm_`, on gradients that are all of one kind."""
        with torch.set_grad_enabled(False):
            factor, device = _factor(max_norm, total), grads[0].device
            torch._foreach_mul_(grads, factor if factor.device == device else factor.to(device))

    def clip_again(self, max_norm: float) -> None:
        """Clip the gradients of a closure's later evaluation, which are not measured."""
        torch.nn.utils.clip_grad_norm_(self.gradients.parameters.tensors, max_norm)

    def before_optimizer(self) -> None:
        """Carry out a skip, and put the learning rate factor into the optimizers."""
        self.gradients.take_for_clipping()
        if not self._engine.applies:
            self._drop_gradients()
        self._rates.apply_factor()

    def after_optimizer(self) -> None:
        self._rates.remove_factor()
        self._engine.updated()

    def abandon_attempt(self) -> None:
        """Undo the learning rate factor, because the trainer is about to retry the update."""
        self._rates.remove_factor()

    @contextmanager
    def scaled_rates(self) -> Iterator[None]:
        """Put the learning rate factor into the optimizers, for a `step` that the loop calls."""
        self._rates.apply_factor()
        try:
            yield
        finally:
            self._rates.remove_factor()

    @torch.no_grad()
    def leave_out(self, optimizer: Optimizer) -> None:
        """Call in place of a `step` that is skipped. The loop may still read the gradients."""
        if optimizer in self._scaled:
            if precision.pending_scale(self._scaler, optimizer) is not None:
                self._scaler.unscale_(optimizer)  # Or the scaler would refuse to update its scale.
            if self._engine.run.update.spares_loss_scale:
                precision.forget_overflow(self._scaler, optimizer)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.zero_()
        vars(optimizer)["_opt_called"] = True  # Or its scheduler would warn of a wrong order.

    def step_optimizers(self) -> None:
        """Afterwards, call `update_scale` once in each step."""
        self.before_optimizer()
        if self._engine.applies and precision.is_active(self._scaler):
            for optimizer in self._scaled:
                self._scaler.step(optimizer)
        elif self._engine.applies:
            for optimizer in self._optimizers:
                optimizer.step()
        self.after_optimizer()

    def update_scale(self) -> None:
        if precision.has_checked_gradients(self._scaler):
            self._scaler.update()

    def _needs_no_results(self, clip_norm: float | None) -> bool:
        if self._precision.scales_loss or self._reruns.is_on or self._may_be_edited:
            return False
        if self._rates.self_computed():
            return False
        if any(isinstance(each, Tensor) for each in self._rates.current()):
            return False  # A scheduler changes it in place.
        if clip_norm == math.inf or not self.gradients.is_sharded:
            return True
        # Elsewhere, clipping takes the norm from the step's collective.
        if self._clippable[0] is not (tensors := self.gradients.parameters.tensors):
            self._clippable = tensors, _torch_can_clip(tensors)
        return self.gradients.layout.is_torchs and self._clippable[1]

    def _scaled_optimizers(self) -> list[Optimizer]:
        """Return the optimizers with gradients, if a scaler is active. It cannot step others."""
        if not precision.is_active(self._scaler):
            return []
        return [each for each in self._optimizers if precision.has_gradients(each)]

    def _loss_scale(self) -> Tensor | None:
        for optimizer in self._scaled:
            if (scale := precision.pending_scale(self._scaler, optimizer)) is not None:
                return scale
        return None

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
        tensors = self.gradients.parameters.tensors
        return [grad for each in tensors if (grad := each.grad) is not None]

    def _clip_any_layout(self, max_norm: float) -> None:
        """Clip with torch where it can, and otherwise with our own norm."""
        gradients, grads = self.gradients, self._grads()
        model = gradients.parameters.model
        if fsdp1 := list(filter(wrappers.is_fsdp1, wrappers.layers(model))):
            fsdp1[0].clip_grad_norm_(max_norm)
        elif gradients.layout.is_torchs and (shards := alike_shards(grads)):
            self.multiply(shards, max_norm, self._shard_total.of(grads, shards))
        elif gradients.layout.is_torchs and _torch_can_clip(grads):
            torch.nn.utils.clip_grad_norm_(gradients.parameters.tensors, max_norm)
        elif norm := gradients.current_norm(self._engine.run.ranks, is_stale=self._may_be_edited):
            factor = _factor(max_norm, norm.total)
            with torch.no_grad():
                for grad in grads:
                    _multiply(grad, factor)


def _factor(max_norm: float, total: Tensor) -> Tensor:
    """torch's `max_norm / x` is this product too, but goes through Python and allocates more."""
    return (total + 1e-6).reciprocal_().mul_(max_norm).clamp_(max=1.0)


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
