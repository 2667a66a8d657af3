"""What a host puts into a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol


class Payload(Protocol):
    """One save's content. It is made on every rank, at a point that the run can resume from."""

    is_copy: bool
    """Whether it has its own copy of the state, so that it can be written in the background."""

    about: Mapping[str, Any]
    """The manifest's `host`, `entry`, `shapes` and `tied`."""

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        """Write this rank's part of what will be at `location`. May be called again after a fault.

        The result is JSON: `healthy`, this rank's own `files`, and whatever `finish` needs.
        """

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        """On rank 0, once all ranks have written."""


class Source(Protocol):
    """A host's side of checkpointing."""

    def capture(self, *, weights_only: bool) -> Payload: ...

    def weights_mark(self) -> object:
        """Something cheap that changes when the weights are swapped for others."""

    def pinned_steps(self) -> Sequence[int]:
        """Steps whose checkpoints the trainer will want back."""
