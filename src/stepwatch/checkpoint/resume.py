"""Chooses the checkpoint to resume from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from stepwatch.api.ranks import Ranks
from stepwatch.checkpoint import transfer
from stepwatch.checkpoint.directory import CheckpointDirectory
from stepwatch.checkpoint.disks import Disks
from stepwatch.checkpoint.manifest import MANIFEST, SUSPECT, Ending, Manifest
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.locations import locate, open_store
from stepwatch.checkpoint.storage.store import Entry, Store
from stepwatch.engine.waiting import patiently_on_rank_zero
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.messages import some

T = TypeVar("T")


class Resume(NamedTuple):
    """A verified checkpoint, in a local folder."""

    folder: Path
    manifest: Manifest
    location: str
    """Where the user keeps it. If that is remote, `folder` is only a copy."""

    @classmethod
    def of(cls, store: Store, name: str) -> "Resume":
        folder, location = store.local_folder(name), store.location(name)
        return cls(folder, Manifest.decode((folder / MANIFEST).read_bytes(), location), location)

    @property
    def entry(self) -> Path:
        return self.folder / self.manifest.entry

    @property
    def ending(self) -> Ending | None:
        return LocalStore(self.folder.parent).ending(self.folder.name)

    def check_optimizer(self, settings: Mapping[str, object]) -> None:
        """Raise if the optimizer is of another class, whose state would mean something else."""
        saved, asked = self.manifest.settings.get("optimizer"), settings.get("optimizer")
        if saved and asked and saved != asked:
            raise CheckpointError(
                f"{self.location} holds the state of the optimizer {saved}, but this run uses "
                f"{asked}. Use {saved} to resume. To start from the same weights with {asked}, "
                "load what `stepwatch export` writes, and use another run_dir."
            )

    def check_model(self, host: str, shapes: Mapping[str, Sequence[int] | None]) -> None:
        """Raise if the checkpoint is from another trainer or model. Lazy shapes are `None`."""
        saved, shapes = _unpruned(self.manifest.shapes), _unpruned(shapes)
        if host != self.manifest.host:
            raise CheckpointError(
                f"{self.location} was saved by {self.manifest.host}, not by {host}"
            )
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
                f"{self.location} is a checkpoint of another model. "
                f"Parameters {'; '.join(listed)}. Use another run_dir, or pass resume=False."
            )


def _unpruned(shapes: Mapping[str, T]) -> dict[str, T]:
    """`torch.nn.utils.prune` renames `weight` to `weight_orig`, at any time during a run."""
    return {name.removesuffix("_orig"): shape for name, shape in shapes.items()}


def newest_first(
    directories: Sequence[CheckpointDirectory],
) -> list[tuple[CheckpointDirectory, Entry]]:
    """List the checkpoints that are not weights-only. On rank 0 only."""
    candidates = [
        (directory, entry)
        for directory in directories
        for entry in directory.catalog.entries()
        if not (entry.manifest and entry.manifest.weights_only)
    ]
    if len({directory.store.location() for directory, _ in candidates}) > 1:
        candidates.sort(
            key=lambda pair: -pair[1].manifest.time if pair[1].manifest else -float("inf")
        )
    return candidates


def newest_good(
    directories: Sequence[CheckpointDirectory], ranks: Ranks, faults: dict[str, str]
) -> Resume | None:
    """Verify and fetch the newest usable checkpoint. Call on all ranks.

    For each checkpoint that is skipped, this adds its location and the reason to `faults`.
    """

    def candidates() -> Iterator[tuple[int, str, str | None, bool]]:
        for directory, (name, manifest, fault) in newest_first(directories):
            if suspicion := directory.store.suspicion(name):
                fault = f"it is suspect (its {SUSPECT} says: {suspicion})"
            yield directories.index(directory), name, fault, bool(manifest and manifest.healthy)

    remaining = candidates()
    while found := patiently_on_rank_zero(ranks, lambda: next(remaining, None)):
        number, name, fault, is_healthy = found
        directory = directories[number]
        fault = fault or directory.fetch(name)
        if is_healthy and not fault:
            return Resume.of(directory.store, name)
        directory.catalog.skipped.add(name)
        faults[directory.store.location(name)] = fault or "its weights are not all finite"
    if faults:
        listed = "".join(f"\n  {location}: {fault}" for location, fault in faults.items())
        raise CheckpointError(
            f"there are checkpoints, but none can be resumed from:{listed}\n"
            "Restore one, or pass resume=False to start from scratch."
        )
    return None


def given(path: str | os.PathLike[str], scratch: Path, ranks: Ranks) -> Resume | None:
    """Verify and fetch an explicit checkpoint. `None` if it is not stepwatch's. On all ranks."""

    def find() -> tuple[str, str, str | None] | None:
        if (found := locate(path, scratch)) is None:
            return None
        store, (name, manifest, fault) = found
        is_partial = manifest and manifest.weights_only
        return store.location(), name, "it holds only the weights" if is_partial else fault

    if (found := patiently_on_rank_zero(ranks, find)) is None:
        return None
    location, name, fault = found
    store = open_store(location, scratch)
    disks = Disks.shared_by(ranks) if isinstance(store, LocalStore) else Disks.find(scratch, ranks)
    if fault := fault or transfer.fetch(store, name, ranks, disks):
        raise CheckpointError(f"cannot resume from {path}: {fault}")
    return Resume.of(store, name)
