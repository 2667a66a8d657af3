"""A fingerprint of one rank's live state at a save, for a resume to compare its own state with."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.state.digests import digest, is_plain, sampled
from stepwatch.backends.torch.state.live_state import PARAMETER, LiveState
from stepwatch.backends.torch.weights import local


def fingerprint_file(rank: int) -> str:
    return f"fingerprint-rank{rank}.json"


@dataclass(kw_only=True)
class Fingerprint:
    """The names of the fields are the keys in the file, and so part of the checkpoint format."""

    tensors: dict[str, str] = field(default_factory=dict)
    """Each tensor's digest by name. It is empty for one that only rank 0 has stored."""
    scalars: dict[str, Any]
    frozen: list[str]
    groups: list[list[list[str]]]
    sharded: list[str]
    """The tensors of which this rank has a shard, which fits only the same number of ranks."""
    extras: dict[str, str] = field(default_factory=dict)
    """The digests of the further tensors that a rollback restores, such as an EMA's."""

    @classmethod
    def outline(cls, live: LiveState, tensors: Mapping[str, Tensor]) -> Self:
        """Return all but the digests, which take time."""
        sharded = [name for name, each in tensors.items() if wrappers.is_dtensor(each)]
        return cls(scalars=live.scalars, frozen=live.frozen, groups=live.groups, sharded=sharded)

    def write(self, folder: Path, rank: int) -> str:
        (folder / fingerprint_file(rank)).write_text(json.dumps(asdict(self)))
        return fingerprint_file(rank)

    @classmethod
    def read(cls, folder: Path, rank: int) -> Self | None:
        """A rank that is new gets rank 0's. `None` for a checkpoint of format version 1."""
        if not (folder / fingerprint_file(0)).exists():
            return None
        first = cls(**json.loads((folder / fingerprint_file(0)).read_bytes()))
        if not (rank and (folder / fingerprint_file(rank)).exists()):
            return first
        own = cls(**json.loads((folder / fingerprint_file(rank)).read_bytes()))
        own.tensors = {k: each or first.tensors.get(k, "") for k, each in own.tensors.items()}
        own.extras = {k: each or first.extras.get(k, "") for k, each in own.extras.items()}
        return own


class FrozenWeights:
    """Knows which frozen weights are still as the script built them, without reading them again.

    A trainer that saves only adapters leaves those out on purpose, and so does stepwatch.
    """

    def __init__(self) -> None:
        self._as_built: dict[str, tuple[Hashable, str]] = {}

    def note(self, live: LiveState, names: Iterable[str]) -> None:
        tensors = live.tensors
        self._as_built = {
            name: (_sign(tensors[name]), digest(tensors[name]))
            for name in (PARAMETER + each for each in names)
            if name in tensors
        }

    def digest_if_as_built(self, name: str, tensor: Tensor) -> str | None:
        sign, known = self._as_built.get(name, (None, None))
        return known if known and not tensor.requires_grad and sign == _sign(tensor) else None

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._as_built.pop(name, None)


def _sign(tensor: Tensor) -> Hashable:
    """The version counts most edits, and the sample shows those made through `.data`."""
    version = 0 if tensor.is_inference() else tensor._version
    return id(tensor), version, is_plain(tensor) and digest(sampled(local(tensor), 4096))
