"""Gradients under a `GradScaler` that someone else drives."""

from typing import Any

import torch
from torch.amp.grad_scaler import OptState


def is_active(scaler: Any) -> bool:
    return scaler is not None and bool(scaler.is_enabled())


def pending_scale(scaler: Any, optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    """What the optimizer's gradients are still multiplied by. Reads the scaler's private state."""
    if not is_active(scaler):
        return None
    state = scaler._per_optimizer_states.get(id(optimizer))
    is_unscaled = state is not None and state["stage"] is not OptState.READY
    scale: torch.Tensor | None = None if is_unscaled else scaler._scale
    return scale


def will_hold_back(scaler: Any, optimizer: torch.optim.Optimizer) -> Any:
    """1 if the scaler has seen an overflow, or has yet to look, and otherwise 0. No host read."""
    if pending_scale(scaler, optimizer) is not None:
        return float(any(p.grad is not None for g in optimizer.param_groups for p in g["params"]))
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    flags = list(state.get("found_inf_per_device", {}).values())
    return torch.stack([each.to(flags[0].device) for each in flags]).max() if flags else 0.0


def forget_overflow(scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    """So that the next `update` does not lower the scale. The gradients must not be applied."""
    state = scaler._per_optimizer_states.get(id(optimizer), {}) if is_active(scaler) else {}
    for flag in state.get("found_inf_per_device", {}).values():
        flag.zero_()


def drop_gradients(scaler: Any, optimizer: torch.optim.Optimizer, *, spares_scale: bool) -> None:
    """Make the optimizer's next step change nothing. Zeros would still move momentum and decay."""
    if pending_scale(scaler, optimizer) is not None:
        # A scaler refuses to step an optimizer whose gradients it has never checked.
        scaler.unscale_(optimizer)
    if spares_scale:
        forget_overflow(scaler, optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
