"""The dtype that a model computes in, and its loss scale."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from stepwatch.backends.torch import wrappers
from stepwatch.utils.patches import Transient


class TorchPrecision:
    """A trainer passes its `autocast` dtype. In a plain loop, a forward hook detects it."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        *,
        scaler: Any,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.use_scaler(scaler)
        self.stepping = optimizers
        """The optimizers whose update is next."""
        self._model = model
        self._device_type = device.type
        self._dtype = autocast
        self._probe: RemovableHandle | None = None
        self._notify_trainer: Callable[[], None] = lambda: None
        self._is_off = False
        self._watching, self._switched = ExitStack(), ExitStack()

    def use_scaler(self, scaler: Any) -> None:
        self.scaler, self.scales_loss = scaler, is_active(scaler)

    def loss_scale(self) -> float:
        return float(self.scaler.get_scale()) if self.scales_loss else 1.0

    def unscaled(self, values: torch.Tensor) -> torch.Tensor:
        """Unscale values measured during this step's backward passes, without a device sync."""
        scale: torch.Tensor | None = self.scaler._scale if self.scales_loss else None
        return values if scale is None else values / scale.to(values.device)

    def held_back(self) -> Any:
        if not self.scales_loss:
            return 0.0
        return sum((will_skip_step(self.scaler, each) for each in self.stepping), 0.0)

    def compute_dtype(self) -> str | None:
        if self._dtype is not None:
            self._remove_probe()
            return str(self._dtype).removeprefix("torch.")
        if self._probe is None:
            self._probe = self._model.register_forward_pre_hook(self._observe)
        return None

    def switch_off(self) -> bool:
        if not self._is_off:
            self._is_off, self._dtype = True, None
            self._watching.close()
            if self.scales_loss:
                self.scales_loss = False
                stop_scaling(self.scaler, self._switched)
            self._notify_trainer()
            stop_autocast(self._model, self._device_type, self._switched)
        return not keeps_half_weights(self._model)

    def when_switched_off(self, notify_trainer: Callable[[], None]) -> None:
        """Register a function for a trainer whose autocast a hook on the model cannot turn off."""
        self._notify_trainer = notify_trainer
        if self._is_off:  # A resumed run may have switched off while it started.
            notify_trainer()

    def before_forward(self, look: Callable[[], None]) -> None:
        def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                look()
                if self._is_off:
                    return leave_autocast(self._device_type, module, args, kwargs)
            return None

        call_before_forward(self._model, hook, self._watching)

    def release(self) -> None:
        self._remove_probe()
        self._watching.close()
        self._switched.close()

    def _remove_probe(self) -> None:
        if self._probe is not None:
            self._probe.remove()
            self._probe = None

    def _observe(self, model: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if torch.is_autocast_enabled(self._device_type):
            self._dtype = torch.get_autocast_dtype(self._device_type)
        else:
            self._dtype = max(model.parameters(), key=torch.Tensor.numel).dtype


def stop_scaling(scaler: Any, undo: ExitStack) -> None:
    # A disabled scaler saves an empty state, which the next launch's scaler refuses to load.
    scaler.state_dict = functools.partial(dict, scaler.state_dict())
    scaler._enabled = False
    undo.callback(setattr, scaler, "_enabled", True)
    undo.callback(delattr, scaler, "state_dict")


def stop_autocast(model: nn.Module, device_type: str, undo: ExitStack) -> None:
    """Hook every module, as autocast may begin anywhere, and the root may never be called."""
    hook = functools.partial(leave_autocast, device_type)
    for module in _hookable(model):
        undo.enter_context(module.register_forward_pre_hook(Transient(hook), with_kwargs=True))


def leave_autocast(device_type: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Turn autocast off until the enclosing block ends and restores the previous setting."""
    if torch.compiler.is_compiling() or not torch.is_autocast_enabled(device_type):
        return None
    torch.set_autocast_enabled(device_type, False)
    half, first = torch.get_autocast_dtype(device_type), next(module.parameters(), None)
    if first is None or not first.is_floating_point():
        return None
    # The block may already have computed some of the inputs.
    return tree_map_only(
        Tensor, lambda each: each.to(first.dtype) if each.dtype == half else each, (args, kwargs)
    )


def call_before_forward(model: nn.Module, hook: Callable[..., Any], undo: ExitStack) -> None:
    """Hook the root and its children, since a Lightning step may never call the root."""
    hookable = _hookable(model)
    for module in {model, *wrappers.unwrap(model).children()}.intersection(hookable):
        undo.enter_context(module.register_forward_pre_hook(Transient(hook), with_kwargs=True))


def keeps_half_weights(model: nn.Module) -> bool:
    """Whether the model computes in half precision even without autocast."""
    dtypes = {each.dtype for each in model.parameters()} | wrappers.fsdp2_compute_dtypes(model)
    return bool(dtypes & {torch.float16, torch.bfloat16})


def _hookable(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]


def is_active(scaler: Any) -> bool:
    return scaler is not None and bool(scaler.is_enabled())


def has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def pending_scale(scaler: Any, optimizer: Optimizer) -> torch.Tensor | None:
    """Return the factor that the gradients are still scaled by, from the scaler's private state."""
    if not is_active(scaler):
        return None
    state = scaler._per_optimizer_states.get(id(optimizer))
    is_unscaled = state is not None and state["stage"] is not OptState.READY
    scale: torch.Tensor | None = None if is_unscaled else scaler._scale
    return scale


def will_skip_step(scaler: Any, optimizer: Optimizer) -> Any:
    """Return 1 if the scaler found an overflow or has not checked yet, else 0. No device sync."""
    if pending_scale(scaler, optimizer) is not None:
        return float(has_gradients(optimizer))
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    flags = list(state.get("found_inf_per_device", {}).values())
    return torch.stack([each.to(flags[0].device) for each in flags]).max() if flags else 0.0


def has_checked_gradients(scaler: Any) -> bool:
    """A scaler refuses to update its scale until it has."""
    states = scaler._per_optimizer_states.values() if is_active(scaler) else ()
    return any(each["found_inf_per_device"] for each in states)


def forget_unscaling(scaler: Any, optimizer: Optimizer) -> None:
    """Make the scaler expect new, scaled gradients in this same step."""
    scaler._per_optimizer_states.pop(id(optimizer), None)


def forget_overflow(scaler: Any, optimizer: Optimizer) -> None:
    """Keep the scaler's next `update` from lowering the scale. Do not apply the gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer), {}) if is_active(scaler) else {}
    for flag in state.get("found_inf_per_device", {}).values():
        flag.zero_()
