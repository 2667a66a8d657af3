"""Finds tensors in a checkpoint by their digests, whichever trainer wrote it and under any key."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.layers import shard_of
from stepwatch.backends.torch.state import plain_data, safe_dcp
from stepwatch.backends.torch.state.digests import digest, kind_of
from stepwatch.utils.errors import CheckpointError

_TORCH_FILES = (".pt", ".bin", ".ckpt")


def digests_in(folder: Path, kinds: Collection[str]) -> set[str]:
    found = set()
    with contextlib.suppress(CheckpointError):  # Shards may be on another node's disk.
        for each in _stored(folder, kinds.__contains__):
            found.add(digest(each))
    return found


def find(folder: Path, wanted: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Return tensors by digest. For a shard's digest, `wanted` has a tensor sharded alike."""
    layouts: dict[str, dict[object, Any]] = {}
    for each, like in wanted.items():
        sharded: Any = like
        if wrappers.is_dtensor(sharded):
            kind = f"{each.partition('[')[0]}{list(sharded.shape)}"
            layouts.setdefault(kind, {})[sharded.device_mesh, sharded.placements] = sharded
        layouts.setdefault(each.rpartition(" ")[0], {})[None] = None
    found: dict[str, Tensor] = {}
    for stored in _stored(folder, layouts.__contains__) if wanted else ():
        for like in layouts[kind_of(stored)].values():
            piece = stored if like is None else shard_of(stored, like).cpu()
            if (key := digest(piece)) in wanted:
                found[key] = piece
        if len(found) == len(wanted):
            break
    return found


def _stored(folder: Path, is_wanted: Callable[[str], bool]) -> Iterator[Tensor]:
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".safetensors":
            yield from (each for each in _in_safetensors(path) if is_wanted(kind_of(each)))
        elif path.suffix in _TORCH_FILES and path.is_file():
            yield from (each for each in _in_torch_file(path) if is_wanted(kind_of(each)))
        elif path.name == safe_dcp.METADATA:
            yield from safe_dcp.each_tensor(path.parent, lambda each: is_wanted(kind_of(each)))


def _in_safetensors(path: Path) -> Iterator[Tensor]:
    with safe_open(path, "pt") as file:
        yield from map(file.get_tensor, file.keys())


def _in_torch_file(path: Path) -> Iterator[Tensor]:
    # What is in a file that cannot be read safely counts as not stored.
    with contextlib.suppress(CheckpointError, ValueError):
        yield from _nested(plain_data.read_tensors(path))


def _nested(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _nested(item)
