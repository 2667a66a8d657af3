"""Chooses the checkpoint to resume from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stepwatch.checkpoint.directory import CheckpointDirectory
from stepwatch.checkpoint.manifest import MANIFEST, SUSPECT, Manifest
from stepwatch.checkpoint.storage.locations import locate
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.messages import some


class Resume(NamedTuple):
    """A verified checkpoint, in a local folder."""

    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, folder: str) -> "Resume":
        return cls(Path(folder), Manifest.decode(Path(folder, MANIFEST).read_bytes(), folder))

    @property
    def entry(self) -> Path:
        return self.folder / self.manifest.entry

    def check_model(self, host: str, shapes: Mapping[str, Sequence[int] | None]) -> None:
        """Raise if the checkpoint is from another trainer or model. Lazy shapes are `None`."""
        saved = self.manifest.shapes
        if host != self.manifest.host:
            raise CheckpointError(f"{self.folder} was saved by {self.manifest.host}, not by {host}")
        differences = {
            "only in the checkpoint": [name for name in saved if name not in shapes],
            "only in the model": [name for name in shapes if name not in saved],
            "of another shape": [
                f"{name} (saved {saved[name]}, now {list(shape)})"
                for name, shape in shapes.items()
                if shape is not None and saved.get(name) not in (None, list(shape))
            ],
        }
        listed = [f"{kind}: {some(names, 8)}" for kind, names in differences.items() if names]
        if listed:
            raise CheckpointError(
                f"{self.folder} is a checkpoint of another model. Parameters {'; '.join(listed)}. "
                "Use another run_dir, or pass resume=False."
            )


def newest_good(directories: Sequence[CheckpointDirectory], faults: dict[str, str]) -> str | None:
    """Return the newest usable checkpoint as a local folder. On rank 0 only.

    For each checkpoint that is skipped, this adds its location and the reason to `faults`.
    """
    candidates = [
        (directory, entry)
        for directory in directories
        for entry in directory.store.entries()
        if not (entry.manifest and entry.manifest.weights_only)
    ]
    if len({directory.store.location() for directory, _ in candidates}) > 1:
        candidates.sort(
            key=lambda pair: -pair[1].manifest.time if pair[1].manifest else -float("inf")
        )
    for directory, entry in candidates:
        if suspicion := directory.store.suspicion(entry.name):
            fault: str | None = f"it is suspect (its {SUSPECT} says: {suspicion})"
        else:
            fault = directory.store.damage(entry)
        if fault is None and entry.manifest and not entry.manifest.healthy:
            fault = "its weights are not all finite"
        if fault is None:
            return str(directory.store.fetch(entry.name))
        directory.skipped.add(entry.name)
        faults[directory.store.location(entry.name)] = fault
    if faults:
        listed = "".join(f"\n  {location}: {fault}" for location, fault in faults.items())
        raise CheckpointError(
            f"there are checkpoints, but none can be resumed from:{listed}\n"
            "Restore one, or pass resume=False to start from scratch."
        )
    return None


def given(path: str | os.PathLike[str], scratch: Path) -> str | None:
    """Verify and fetch an explicit checkpoint. `None` if it is not stepwatch's. On rank 0 only."""
    found = locate(path, scratch)
    if found is None:
        return None
    store, entry = found
    fault = store.damage(entry)
    if fault is None and entry.manifest and entry.manifest.weights_only:
        fault = "it holds only the weights"
    if fault:
        raise CheckpointError(f"cannot resume from {path}: {fault}")
    return str(store.fetch(entry.name))
