"""CPU buffers for a save's copies, which later saves use again."""

from collections.abc import Mapping

import torch
from torch import Tensor

_ALIGNMENT = 64


class BufferPool:
    def __init__(self) -> None:
        self._buffers: dict[object, Tensor] = {}

    def buffers_like(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        kinds = {key: (key, each.shape, each.dtype) for key, each in tensors.items()}
        # A weights-only save must not free the buffers that the next full save needs.
        if not self._buffers.keys() >= set(kinds.values()):
            self._buffers = {}
            self._buffers = {kinds[key]: each for key, each in _allocate(tensors).items()}
        return {key: self._buffers[kind] for key, kind in kinds.items()}


def slabs(sizes: Mapping[str, int]) -> list[tuple[int, dict[str, int]]]:
    """Pack blocks into slabs whose sizes are powers of two. Return each one's size and offsets.

    torch rounds every pinned allocation up to such a size (ATen/core/CachingHostAllocator.h), so a
    buffer for each tensor could take twice the memory.
    """
    left = {key: -(-sizes[key] // _ALIGNMENT) * _ALIGNMENT for key in sizes}
    left = dict(sorted(left.items(), key=lambda each: -each[1]))
    packed = []
    while left:
        holds_largest = 1 << (max(left.values()) - 1).bit_length()
        size = max(holds_largest, 1 << sum(left.values()).bit_length() >> 1)
        offsets, used = {}, 0
        for key in list(left):
            if used + left[key] <= size:
                offsets[key] = used
                used += left.pop(key)
        packed.append((size, offsets))
    return packed


def _allocate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    buffers = {
        key: torch.empty(e.shape, dtype=e.dtype, device="cpu")
        for key, e in tensors.items()
        if not e.numel()
    }
    pins = any(each.is_cuda for each in tensors.values())
    sizes = {
        key: each.numel() * each.dtype.itemsize for key, each in tensors.items() if each.numel()
    }
    for size, offsets in slabs(sizes):
        slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins).numpy()
        for key, offset in offsets.items():
            # Not a view: `torch.save` would write all of its storage.
            flat = torch.frombuffer(slab[offset : offset + sizes[key]], dtype=tensors[key].dtype)
            buffers[key] = flat.view(tensors[key].shape)
    return buffers
