"""Takes autocast and a loss scaler out of a run that someone else has set them up for."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stepwatch.core.transient import Transient
from stepwatch.hosts.pytorch import sharding, wrappers


def stop_scaling(scaler: Any, undo: ExitStack) -> None:
    # A disabled scaler would save an empty state, which the next start's scaler refuses to load.
    scaler.state_dict = functools.partial(dict, scaler.state_dict())
    scaler._enabled = False
    undo.callback(setattr, scaler, "_enabled", True)
    undo.callback(delattr, scaler, "state_dict")


def stop_autocast(model: nn.Module, device_type: str, undo: ExitStack) -> None:
    """On every module, since the autocast block may begin anywhere, or the root not be called."""
    hook = functools.partial(leave_autocast, device_type)
    for module in _hookable(model):
        undo.enter_context(module.register_forward_pre_hook(Transient(hook), with_kwargs=True))


def leave_autocast(device_type: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """It stays off until the block ends, which then restores what was before it."""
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
    """On the root's children too, since a Lightning step may never call the root."""
    hookable = _hookable(model)
    for module in {model, *wrappers.unwrap(model).children()}.intersection(hookable):
        undo.enter_context(module.register_forward_pre_hook(Transient(hook), with_kwargs=True))


def keeps_half_weights(model: nn.Module) -> bool:
    """Such a model computes in half precision with or without autocast."""
    dtypes = {each.dtype for each in model.parameters()} | sharding.fsdp2_compute_dtypes(model)
    return bool(dtypes & {torch.float16, torch.bfloat16})


def _hookable(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
