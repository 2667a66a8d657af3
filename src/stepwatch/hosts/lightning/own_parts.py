"""Lightning's checkpoint has only rank 0's state of the data module, the callbacks and the hooks.

Each other rank adds the parts in which it differs, such as its own position in the data.
"""

import contextlib
from pathlib import Path
from typing import Any

from torch import Tensor

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.state import plain_data
from stepwatch.backends.torch.state.digests import replica_checksum
from stepwatch.backends.torch.state.replicas import unlike_rank_zero
from stepwatch.utils.errors import CheckpointError

_CHECKED_ELSEWHERE = ("state_dict", "current_model_state", "optimizer_states", "loops", "callbacks")
_CALLBACK = "callbacks/"


def write(checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> None:
    """Call on all ranks, each with the checkpoint that it has dumped."""
    if ranks.world_size == 1:
        return
    parts = {key: part for key, part in checkpoint.items() if key not in _CHECKED_ELSEWHERE}
    parts |= {_CALLBACK + key: part for key, part in checkpoint.get("callbacks", {}).items()}
    parts.pop(f"{_CALLBACK}stepwatch", None)
    checksums = {key: each for key, part in parts.items() if (each := _checksum(part))}
    if own := unlike_rank_zero(checksums, ranks):
        packed = plain_data.pack({key: parts[key] for key in own})
        _path(folder, ranks.rank).write_bytes(plain_data.to_bytes(packed))


def put_back(checkpoint: dict[str, Any], folder: Path, rank: int) -> None:
    if _path(folder, rank).exists():
        for key, part in plain_data.unpack(plain_data.read(_path(folder, rank))).items():
            home = checkpoint["callbacks"] if key.startswith(_CALLBACK) else checkpoint
            home[key.removeprefix(_CALLBACK)] = part


def _path(folder: Path, rank: int) -> Path:
    return folder / f"lightning-rank{rank}.pt"


def _checksum(part: Any) -> str | None:
    """`None` for a part that is sharded, or that is not plain data."""
    tensors: dict[str, Tensor] = {}
    with contextlib.suppress(CheckpointError):
        packed = plain_data.pack(part, "", tensors.__setitem__)
        if not any(map(wrappers.is_dtensor, tensors.values())):
            return " ".join([repr(packed), *map(replica_checksum, tensors.values())])
    return None
