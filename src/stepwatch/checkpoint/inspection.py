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
    """Find the newest checkpoint that is safe to resume from.

    This reads the whole checkpoint to verify its checksums. It skips checkpoints that are damaged,
    are marked as suspect or have non-finite weights. It returns a weights-only checkpoint only if
    there is no usable full one.

    Args:
        folder: A run folder, or a folder of checkpoints as a path or an fsspec URL.

    Returns:
        A `Path`, a URL if `folder` is one, or `None` if there is no usable checkpoint. Pass it to
        `resume_from_checkpoint=`, to `ckpt_path=` or, as a `str`, to `load_path=`. If the trainer
        expects a file, this is that file inside the checkpoint's folder.
    """
    found = entries_in(folder)
    found.sort(key=lambda pair: bool(pair[1].manifest and pair[1].manifest.weights_only))
    return _first_usable(found)


def latest_weights(folder: str | os.PathLike[str]) -> Path | str | None:
    """Like `latest_checkpoint`, but without preferring full checkpoints to weights-only ones."""
    return _first_usable(entries_in(folder))


def verify(folder: str) -> Iterator[tuple[Entry, str | None, str | None]]:
    """Return each checkpoint in `folder`, with its damage and the reason why it is suspect.

    `folder` may also be a single checkpoint.
    """
    found = entries_in(folder)
    if not found and (only := locate(folder)):
        found = [only]
    if not found:
        raise CheckpointError(f"there is no checkpoint in {folder}")
    return ((entry, store.damage(entry), store.suspicion(entry.name)) for store, entry in found)


def entries_in(folder: str | os.PathLike[str]) -> list[tuple[Store, Entry]]:
    """Return the checkpoints in a folder or a run folder, newest first."""
    store = open_store(folder)
    stores = [store]
    if isinstance(store, LocalStore) and layout.holds_run(store.root) and not store.entries():
        stores = [LocalStore(store.root / name) for name in (layout.CHECKPOINTS, layout.RESUMABLE)]
    found = [(each, entry) for each in stores for entry in each.entries()]
    if len({each for each, _ in found}) > 1:  # Each store has a sequence of its own.
        found.sort(key=lambda pair: -pair[1].manifest.time if pair[1].manifest else -math.inf)
    return found


def _first_usable(found: Iterable[tuple[Store, Entry]]) -> Path | str | None:
    for store, entry in found:
        if entry.manifest and store.is_usable(entry):
            location = f"{store.location(entry.name)}/{entry.manifest.entry}".rstrip("/")
            return Path(location) if isinstance(store, LocalStore) else location
    return None
