"""Reads `torch.distributed.checkpoint` folders without running code from them."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from stepwatch.utils.errors import CheckpointError

METADATA = ".metadata"

_BATCH_BYTES = 256 << 20
_DCP = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch": {
        "Size",
        *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
    },
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> Metadata:
    try:
        with (folder / METADATA).open("rb") as file:
            metadata: Metadata = _Unpickler(file).load()
    except Exception as error:
        raise CheckpointError(f"refusing to load {folder / METADATA}: {error}") from None
    return metadata


def check_metadata_under(folder: Path) -> None:
    """Check the metadata of a sharded checkpoint before the trainer unpickles it."""
    for path in folder.rglob(METADATA):
        read_metadata(path.parent)


def tensor_metadata(folder: Path) -> dict[str, TensorStorageMetadata]:
    found = read_metadata(folder).state_dict_metadata
    return {key: each for key, each in found.items() if isinstance(each, TensorStorageMetadata)}


def empty_like(saved: TensorStorageMetadata) -> Tensor:
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


class _Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        metadata = read_metadata(Path(self.path))
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        return metadata


def load_into(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Load only tensors, since torch would unpickle other values unchecked. Uses no collective."""
    planner = DefaultLoadPlanner(flatten_state_dict=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            load(dict(tensors), storage_reader=_Reader(folder), planner=planner, no_dist=True)
    except CheckpointException as error:  # Not an `Exception`.
        cause = next(iter(error.failures.values()))[0]
        raise CheckpointError(f"cannot load {folder}: {cause}") from None


def each_tensor(folder: Path, is_wanted: Callable[[Tensor], bool]) -> Iterator[Tensor]:
    """Load whole tensors, a few at a time. `is_wanted` gets a tensor with no values."""
    batch: dict[str, Tensor] = {}
    saved = tensor_metadata(folder)
    for number, (key, each) in enumerate(saved.items(), start=1):
        if is_wanted(torch.empty(each.size, dtype=each.properties.dtype, device="meta")):
            batch[key] = empty_like(each)
        if batch and (number == len(saved) or sum(t.nbytes for t in batch.values()) > _BATCH_BYTES):
            load_into(batch, folder)
            yield from batch.values()
            batch = {}
