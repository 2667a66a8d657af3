"""Finds and checks checkpoints from outside a run."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.locations import locate, open_store
from stepwatch.checkpoint.storage.store import Entry, Store
from stepwatch.run_folder import layout
from stepwatch.utils.errors import CheckpointError


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | str | None:
    """The newest sound checkpoint in a folder of them or a run folder, and a full one if any is.

    It fits `resume_from_checkpoint=` and `ckpt_path=`. For a URL it is a URL.
    """
    found = entries_in(folder)
    found.sort(key=lambda pair: bool(pair[1].manifest and pair[1].manifest.weights_only))
    return _first_sound(found)


def latest_weights(folder: str | os.PathLike[str]) -> Path | str | None:
    """The newest sound checkpoint, full or not."""
    return _first_sound(entries_in(folder))


def verify(folder: str) -> Iterator[tuple[Entry, str | None, str | None]]:
    """Each checkpoint with its damage, and why it is suspect. `folder` may also be just one."""
    found = entries_in(folder)
    if not found and (only := locate(folder)):
        found = [only]
    if not found:
        raise CheckpointError(f"there is no checkpoint in {folder}")
    return ((entry, store.damage(entry), store.suspicion(entry.name)) for store, entry in found)


def entries_in(folder: str | os.PathLike[str]) -> list[tuple[Store, Entry]]:
    """Newest first."""
    store = open_store(folder)
    stores = [store]
    if isinstance(store, LocalStore) and layout.holds_run(store.root) and not store.entries():
        stores = [LocalStore(store.root / name) for name in (layout.CHECKPOINTS, layout.RESUMABLE)]
    found = [(each, entry) for each in stores for entry in each.entries()]
    if len({each for each, _ in found}) > 1:  # Each store has a sequence of its own.
        found.sort(key=lambda pair: -pair[1].manifest.time if pair[1].manifest else -math.inf)
    return found


def _first_sound(found: Iterable[tuple[Store, Entry]]) -> Path | str | None:
    for store, entry in found:
        if entry.manifest and store.is_sound(entry):
            location = f"{store.location(entry.name)}/{entry.manifest.entry}".rstrip("/")
            return Path(location) if isinstance(store, LocalStore) else location
    return None
