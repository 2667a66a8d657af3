"""Finds the plain objects inside those that Accelerate or Fabric have prepared."""

import sys
from typing import Any

import torch
from torch import nn

from stepwatch.backends.torch import wrappers
from stepwatch.utils.imports import is_instance
from stepwatch.utils.patches import Patches

_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_AUTOCAST = {
    **dict.fromkeys(("bf16", "bf16-mixed"), torch.bfloat16),
    **dict.fromkeys(("fp16", "16-mixed"), torch.float16),
}


def is_fabrics(value: object, name: str) -> bool:
    return any(is_instance(value, module, name) for module in _FABRIC)


def library_of(part: object) -> str | None:
    """Return the library that has prepared a model, an optimizer or a scheduler, if one has."""
    if is_instance(part, "accelerate.optimizer", "AcceleratedOptimizer") or is_instance(
        part, "accelerate.scheduler", "AcceleratedScheduler"
    ):
        return "Accelerate"
    is_set_up = is_fabrics(part, "_FabricModule") or is_fabrics(part, "_FabricOptimizer")
    return "Fabric" if is_set_up else None


def autocast_of(model: Any) -> torch.dtype | None:
    """Both put autocast inside the model's `forward`, where a hook on the model cannot see it."""
    if is_fabrics(model, "_FabricModule"):
        return _AUTOCAST.get(model._strategy.precision.precision)
    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized() and _autocast_modules(model):
        return _AUTOCAST.get(state.AcceleratorState().mixed_precision)
    return None


def stop_autocast(model: nn.Module, patches: Patches) -> None:
    for module in _autocast_modules(model):
        patches.set(module, "forward", module._original_forward)


def _autocast_modules(model: nn.Module) -> list[nn.Module]:
    """Return the layers whose `forward` Accelerate has replaced."""
    return [each for each in wrappers.layers(model) if "_original_forward" in vars(each)]


def reduces_each_batch(accelerator: Any) -> bool:
    return bool(accelerator and accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"))


def set_epoch(loader: Any, epoch: int) -> None:
    """A prepared loader counts its own passes, and shuffles by that count."""
    if is_fabrics(loader, "_FabricDataLoader"):
        loader._num_iter_calls = epoch
    elif is_accelerates(loader):
        loader.set_epoch(epoch)


def is_accelerates(loader: Any) -> bool:
    return is_instance(loader, "accelerate.data_loader", "DataLoaderStateMixin")


def plain_optimizer(optimizer: Any) -> Any:
    while library_of(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def plain_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if library_of(scheduler) else scheduler


def without_progress_bar(loader: Any) -> Any:
    """A progress bar passes its loader's batches on as they are."""
    while is_instance(loader, "tqdm", "tqdm"):
        loader = loader.iterable
    return loader


def plain_loader(loader: Any) -> Any:
    loader = without_progress_bar(loader)
    if is_fabrics(loader, "_FabricDataLoader"):
        return loader._dataloader
    return getattr(loader, "base_dataloader", loader)


def source_of(loader: Any) -> Any:
    """Return the loader whose batches this rank gets as they are. A dispatcher splits them."""
    is_split = is_instance(loader, "accelerate.data_loader", "DataLoaderDispatcher")
    return None if is_split else plain_loader(loader)
