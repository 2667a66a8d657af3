"""The device that MindSpore trains on."""

from collections.abc import Mapping

import mindspore as ms

_MEMORY = {
    "allocated_bytes": "total_allocated_memory",
    "peak_allocated_bytes": "max_allocated_memory",
    "reserved_bytes": "total_reserved_memory",
    "peak_reserved_bytes": "max_reserved_memory",
}


class MindSporeDevice:
    cuda_index, count = None, 1

    def __init__(self) -> None:
        target = ms.get_context("device_target")
        self.name: str | None = None if target == "CPU" else target

    def free_bytes(self) -> None:
        return None

    def memory(self) -> Mapping[str, float]:
        if self.name is None:
            return {}
        figures = ms.runtime.memory_stats()
        return {ours: figures[theirs] for ours, theirs in _MEMORY.items() if theirs in figures}
