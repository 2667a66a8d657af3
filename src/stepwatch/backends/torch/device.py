"""The devices that a model trains on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.backends.torch import wrappers

_CPU = torch.device("cpu")

# Metric name: (statistic, field) in the CUDA allocator's figures for all pools.
_CUDA_MEMORY = {
    "allocated_bytes": ("allocated_bytes", "current"),
    "peak_allocated_bytes": ("allocated_bytes", "peak"),
    "reserved_bytes": ("reserved_bytes", "current"),
    "peak_reserved_bytes": ("reserved_bytes", "peak"),
    "active_bytes": ("active_bytes", "current"),
    "peak_active_bytes": ("active_bytes", "peak"),
    "inactive_bytes": ("inactive_split_bytes", "current"),
    "peak_inactive_bytes": ("inactive_split_bytes", "peak"),
    "alloc_requests": ("allocation", "allocated"),
    "free_requests": ("allocation", "freed"),
}


def devices_of(model: nn.Module, parameters: Sequence[Tensor]) -> list[torch.device]:
    """Return the accelerators that a model computes on, or else the CPU."""
    found = []
    each: Any
    for each in parameters:
        kind = each.device_mesh.device_type if wrappers.is_dtensor(each) else each.device.type
        if kind == each.device.type:
            found.append(each.device)
        else:  # FSDP2 has offloaded it, and computes on the current device of its mesh's type.
            found.append(torch.device(kind, torch.get_device_module(kind).current_device()))
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            found += [
                torch.device(module.src_device_obj.type, index) for index in module.device_ids
            ]
    return list(dict.fromkeys(e for e in found if e.type not in ("cpu", "meta"))) or [_CPU]


class TorchDevice:
    """One rank's devices. The first stands for all, except in the figures on memory."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices, self._device = devices, devices[0]

    @property
    def name(self) -> str | None:
        if self._device.type == "cuda":
            return torch.cuda.get_device_name(self._device)
        return None if self._device.type == "cpu" else self._device.type

    @property
    def count(self) -> int:
        return len(self._devices)

    @property
    def cuda_index(self) -> int | None:
        return self._device.index if self._device.type == "cuda" else None

    def free_bytes(self) -> float | None:
        free = [
            torch.cuda.mem_get_info(each)[0]
            + figures["reserved_bytes"]
            - figures["allocated_bytes"]
            for each in self._devices
            if each.type == "cuda" and (figures := _cuda_memory(each))
        ]
        return min(free, default=None)

    def memory(self) -> Mapping[str, float]:
        if self._device.type == "mps":
            return {
                "allocated_bytes": torch.mps.current_allocated_memory(),
                "reserved_bytes": torch.mps.driver_allocated_memory(),
            }
        if self._device.type != "cuda":
            return {}
        highest = _cuda_memory(self._device)
        for figures in map(_cuda_memory, self._devices[1:]):
            highest |= {name: max(each, highest.get(name, 0)) for name, each in figures.items()}
        return highest


def _cuda_memory(device: torch.device) -> dict[str, float]:
    # `memory_stats` would flatten and sort all of these on every call.
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:
        return {}
    figures = {name: stats[stat]["all"][field] for name, (stat, field) in _CUDA_MEMORY.items()}
    return {**figures, "alloc_retries": stats["num_alloc_retries"]}
