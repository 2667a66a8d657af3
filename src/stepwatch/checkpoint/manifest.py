"""The manifest that makes a folder a checkpoint."""

import json
from dataclasses import asdict, dataclass, field
from typing import IO, Any, NamedTuple

import xxhash

from stepwatch.utils.errors import CheckpointError

FORMAT = "stepwatch-checkpoint"
FORMAT_VERSION = 2

MANIFEST = "manifest.json"
SCORES = "scores.json"
"""The manifest does not cover this file, since a step may be evaluated after its commit."""

SUSPECT = "suspect.txt"
"""A guard adds this file to a checkpoint that should not be resumed from. It holds the reason."""

ENDING = "ending.json"
"""Added to a run's last checkpoint when the run ends."""

SCORED_WEIGHTS, DELIVERED_WEIGHTS = "scored-weights.pt", "delivered-weights.pt"
"""Added if an evaluation or the end of training used other weights than those that train."""

_BLOCK = 4 << 20


def rank_file(rank: int) -> str:
    return f"stepwatch-rank{rank}.pt"


class Ending(NamedTuple):
    """How a run ended, if it was neither cut off nor stopped for trouble."""

    step: int
    epochs: float
    has_totals: bool
    """Whether stepwatch was told the length of the run."""
    has_reached_goal: bool
    """Whether early stopping ended it, so that asking for more steps changes nothing."""
    weights_of_step: int | None
    """The step whose checkpoint the trainer loaded at the end, if it did."""


class NewerFormatError(CheckpointError):
    """The checkpoint is from a newer stepwatch. A resume must not fall back to an older one."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    run_id: str
    sequence: int
    """Counts the saves to this folder. The highest is the newest, whatever its step."""
    step: int
    time: float
    world_size: int
    weights_only: bool
    host: str
    entry: str = ""
    """The file or subfolder that the trainer loads. Empty if it loads the folder itself."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    healthy: bool = True
    """Whether every weight is finite."""
    id: str = ""
    """Unique to this save. It and `settings` are empty in format version 1."""
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)

    def encode(self) -> bytes:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps({**content, "xxh3_128": _checksum(content)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, where: str) -> "Manifest":
        """Raises `ValueError` if the manifest is damaged."""
        content = json.loads(data)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError("it is not a stepwatch manifest")
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{where} has format version {version}, and this stepwatch reads up to "
                f"{FORMAT_VERSION}. Upgrade stepwatch to use it."
            )
        if content.pop("xxh3_128", None) != _checksum(content):
            raise ValueError("its own checksum is wrong")
        del content["format"], content["format_version"]
        return cls(**content)


def measure(file: IO[bytes]) -> dict[str, Any]:
    """Return a file's size and checksum, as the manifest records them."""
    digest, size = xxhash.xxh3_128(), 0
    while block := file.read(_BLOCK):
        digest.update(block)
        size += len(block)
    return {"bytes": size, "xxh3_128": digest.hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
