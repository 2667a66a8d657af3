"""The device that a model trains on."""

from collections.abc import Mapping

import torch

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


class TorchDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def name(self) -> str | None:
        if self._device.type == "cuda":
            return torch.cuda.get_device_name(self._device)
        return None if self._device.type == "cpu" else self._device.type

    @property
    def cuda_index(self) -> int | None:
        return self._device.index if self._device.type == "cuda" else None

    def free_bytes(self) -> float | None:
        if self._device.type != "cuda" or not (figures := self.memory()):
            return None
        cached = figures["reserved_bytes"] - figures["allocated_bytes"]
        return torch.cuda.mem_get_info(self._device)[0] + cached

    def memory(self) -> Mapping[str, float]:
        if self._device.type == "mps":
            return {
                "allocated_bytes": torch.mps.current_allocated_memory(),
                "reserved_bytes": torch.mps.driver_allocated_memory(),
            }
        if self._device.type != "cuda":
            return {}
        # `memory_stats` would flatten and sort all of these on every call.
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        if not stats:
            return {}
        figures = {name: stats[stat]["all"][field] for name, (stat, field) in _CUDA_MEMORY.items()}
        return {**figures, "alloc_retries": stats["num_alloc_retries"]}
