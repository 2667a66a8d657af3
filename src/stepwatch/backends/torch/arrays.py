"""Copies tensors to the CPU with one transfer per device, and waits only when they are needed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepwatch.backends.torch import wrappers


def reads_at_once(device: torch.device) -> bool:
    return device.type == "cpu"


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        """`device` is the one that trains."""
        self._reads_at_once = reads_at_once(device)

    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def hold(self, value: Any) -> Tensor:
        if type(value) is not Tensor and wrappers.is_dtensor(value):
            value = value.full_tensor()
        # After a forward pass has emptied the caches, each call into torch takes some 20 us.
        value = value.detach() if value.requires_grad else value
        wide = value.float() if value.is_mps else value.double()
        held: Tensor = value.clone() if wide is value else wide
        return held if held.ndim == 1 else held.reshape(-1)

    def hold_scalar(self, value: Any) -> Tensor | float:
        if self._reads_at_once and type(value) is Tensor:
            return float(value.item())
        return self.hold(value)

    def fetch(self, held: Sequence[Tensor]) -> Callable[[], list[float]]:
        devices = [tensor.device for tensor in held]
        if len(set(devices)) == 1:
            return _start_copy(held)
        copies = {
            device: _start_copy([each for each in held if each.device == device])
            for device in set(devices)
        }
        sizes = [tensor.numel() for tensor in held]

        def wait() -> list[float]:
            numbers = {device: iter(copy()) for device, copy in copies.items()}
            places = zip(devices, sizes, strict=True)
            return [number for device, size in places for number in islice(numbers[device], size)]

        return wait

    def copy(self, batch: Any) -> Any:
        return _on_cpu(batch)

    def save(self, value: Any, path: Path) -> None:
        torch.save(_on_cpu(value), path)


def _on_cpu(value: Any) -> Any:
    """Copy to the CPU, into plain containers where possible, which load without running code."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)  # A view would save its whole storage.
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    return [_on_cpu(item) for item in value] if isinstance(value, list | tuple) else value


def _start_copy(tensors: Sequence[Tensor]) -> Callable[[], list[float]]:
    joined = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
    if not joined.is_cuda:
        return joined.tolist
    pinned = torch.empty(joined.shape, dtype=joined.dtype, device="cpu", pin_memory=True)
    pinned.copy_(joined, non_blocking=True)
    copied = torch.cuda.current_stream(joined.device).record_event()

    def wait() -> list[float]:
        copied.synchronize()
        return pinned.tolist()

    return wait
