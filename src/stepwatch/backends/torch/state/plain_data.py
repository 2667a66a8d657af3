"""Converts state to a form that loads without running code."""

import io
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.utils.errors import CheckpointError

_TAG = "__stepwatch__"
_LEAVES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


def pack(
    value: Any, path: str = "state", on_tensor: Callable[[str, Tensor], None] | None = None
) -> Any:
    """Return a copy made of plain values. `on_tensor` takes each tensor, leaving only its path."""
    if isinstance(value, Tensor):
        if on_tensor is None:
            return value.detach()
        on_tensor(path, value)
        return {_TAG: "tensor", "value": path}
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in _LEAVES:
        return value
    if isinstance(value, np.ndarray):
        return {_TAG: "array", "value": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, Mapping):
        items = {key: pack(item, f"{path}/{key}", on_tensor) for key, item in value.items()}
        cls: Any = type(value)
        return cls(items) if cls in (Counter, OrderedDict) else items
    if isinstance(value, list | tuple | set | deque):
        parts = [pack(item, f"{path}/{index}", on_tensor) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {_TAG: "deque", "value": parts, "maxlen": value.maxlen}
        return (
            parts
            if isinstance(value, list)
            else set(parts)
            if isinstance(value, set)
            else tuple(parts)
        )
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which could not be loaded without running code. "
        "Return only tensors, arrays and plain Python values from state_dict()."
    )


def unpack(value: Any, tensors: Mapping[str, Tensor] | None = None) -> Any:
    if isinstance(value, dict):
        tag = value.get(_TAG)
        if tag == "tensor":
            return (tensors or {})[value["value"]]
        if tag == "array":
            return np.array(value["value"], dtype=value["dtype"])
        if tag == "deque":
            return deque(unpack(value["value"], tensors), value["maxlen"])
        return type(value)({key: unpack(item, tensors) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(unpack(item, tensors) for item in value)
    return value


def tensor_paths(packed: Any) -> Iterator[str]:
    """Yield the paths that `pack` has left in place of tensors."""
    if isinstance(packed, dict) and packed.get(_TAG) == "tensor":
        yield packed["value"]
    elif isinstance(packed, dict | list | tuple):
        for item in packed.values() if isinstance(packed, dict) else packed:
            yield from tensor_paths(item)


def to_bytes(packed: Any) -> bytes:
    torch.save(packed, file := io.BytesIO())
    return file.getvalue()


def read(path: Path, *, mmap: bool = False) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:
        raise CheckpointError(
            f"{path} does not load as plain data ({type(error).__name__})"
        ) from error


class _Placeholder:
    """Replaces any pickled object, so that none of the file's code runs."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_tensors(path: Path) -> Any:
    """Read the tensors from a trainer's own file, which may also hold objects of any class."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
        return read(path, mmap=True)
