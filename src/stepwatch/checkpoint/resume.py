"""Chooses the checkpoint to resume from, and makes room for a run that starts elsewhere."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stepwatch.checkpoint.inspection import locate
from stepwatch.checkpoint.keeper import Keeper
from stepwatch.checkpoint.local import LocalStore
from stepwatch.checkpoint.manifest import MANIFEST, SUSPECT, Manifest
from stepwatch.core.errors import CheckpointError, CheckpointExistsError
from stepwatch.core.folder import layout
from stepwatch.core.notices import warn

INEXACT = "this resume may not be exact"
_MAX_KEYS_SHOWN = 8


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
        """A shape of `None` is a lazy parameter's."""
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
        listed = [f"{kind}: {_some(names)}" for kind, names in differences.items() if names]
        if listed:
            raise CheckpointError(
                f"{self.folder} is a checkpoint of another model. Parameters {'; '.join(listed)}. "
                "Use another run_dir, or pass resume=False."
            )


def newest_good(keepers: Sequence[Keeper], faults: dict[str, str]) -> str | None:
    """On rank 0. `faults` gets the location of each checkpoint passed over, and the reason."""
    candidates = [
        (keeper, entry)
        for keeper in keepers
        for entry in keeper.store.entries()
        if not (entry.manifest and entry.manifest.weights_only)
    ]
    if len({keeper.store.location() for keeper, _ in candidates}) > 1:
        candidates.sort(
            key=lambda pair: -pair[1].manifest.time if pair[1].manifest else -float("inf")
        )
    for keeper, entry in candidates:
        if suspicion := keeper.store.suspicion(entry.name):
            fault: str | None = f"it is suspect ({suspicion}; its {SUSPECT} says so)"
        else:
            fault = keeper.store.damage(entry)
        if fault is None and entry.manifest and not entry.manifest.healthy:
            fault = "its weights are not all finite"
        if fault is None:
            return str(keeper.store.fetch(entry.name))
        keeper.passed_over.add(entry.name)
        faults[keeper.store.location(entry.name)] = fault
    if faults:
        listed = "".join(f"\n  {location}: {fault}" for location, fault in faults.items())
        raise CheckpointError(
            f"there are checkpoints, but none can be resumed from:{listed}\n"
            "Restore one, or pass resume=False to start from scratch."
        )
    return None


def given(path: str | os.PathLike[str], scratch: Path) -> str | None:
    """On rank 0. The user's own choice, verified if it is a checkpoint of ours."""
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


def check_room(keepers: Sequence[Keeper], step: int) -> None:
    """On rank 0, for a run that does not go on from the folder's newest checkpoint."""
    for keeper in keepers:
        if keeper.saver.overwrite or not (step or keeper.saver.save_folder):
            continue
        entries = [e for e in keeper.store.entries() if e.manifest and e.manifest.step > step]
        # The others are why `latest_checkpoint` may have chosen an older one.
        if any(keeper.store.is_sound(entry) for entry in entries):
            later = [entry.name for entry in entries]
            raise CheckpointExistsError(
                f"{keeper.store.location()} has checkpoints from after step {step}, where this "
                f"run starts: {_some(later)}. Use another save_folder, or overwrite=True."
            )


def move_aside(keeper: Keeper, run_dir: Path) -> None:
    """On rank 0. In the run folder, an earlier run's checkpoints follow its records."""
    store = keeper.store
    entries = [] if keeper.saver.save_folder else store.entries()
    if not entries or not isinstance(store, LocalStore):
        return
    home = max(run_dir.glob(f"{layout.EARLIER}/*"), default=None)
    if home is None or (home / layout.CHECKPOINTS).exists():
        home = layout.next_numbered(run_dir / layout.EARLIER)
    target = home / layout.CHECKPOINTS
    target.mkdir(parents=True)
    names = {entry.name for entry in entries}
    links = [
        path for path in store.root.iterdir() if path.is_symlink() and str(path.readlink()) in names
    ]
    # Oldest first: if this is cut short, a resume still finds the newest.
    for path in [*links, *(store.root / entry.name for entry in reversed(entries))]:
        path.rename(target / path.name)
    warn(f"the checkpoints of an earlier run were moved to {target}")


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MAX_KEYS_SHOWN
    return ", ".join(names[:_MAX_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")
