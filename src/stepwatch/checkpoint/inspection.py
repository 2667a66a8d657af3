"""Finds and checks checkpoints from outside a run."""

import os
from collections.abc import Iterator
from pathlib import Path

from stepwatch.checkpoint.local import LocalStore
from stepwatch.checkpoint.store import Entry, Store
from stepwatch.core.errors import CheckpointError
from stepwatch.core.folder import layout


def open_store(location: str | os.PathLike[str], scratch: Path = Path()) -> Store:
    """`scratch` is needed only to write to a URL, or to fetch from it."""
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return LocalStore(Path(text).expanduser().absolute())
    from stepwatch.checkpoint.remote import RemoteStore

    return RemoteStore(text, scratch)


def latest_checkpoint(folder: str | os.PathLike[str]) -> Path | str | None:
    """The newest checkpoint that verifies and is not suspect, in a folder of them or a run folder.

    It fits `resume_from_checkpoint=` and `ckpt_path=`. For a URL it is a URL.
    """
    store, entries = _entries_in(folder)
    for entry in entries:
        if entry.manifest and store.is_sound(entry):
            location = f"{store.location(entry.name)}/{entry.manifest.entry}".rstrip("/")
            return Path(location) if isinstance(store, LocalStore) else location
    return None


def verify(folder: str) -> Iterator[tuple[Entry, str | None, str | None]]:
    """Each checkpoint with its damage, and why it is suspect. `folder` may also be just one."""
    store, entries = _entries_in(folder)
    if not entries and (found := locate(folder)):
        store, entries = found[0], [found[1]]
    if not entries:
        raise CheckpointError(f"there is no checkpoint in {folder}")
    return ((entry, store.damage(entry), store.suspicion(entry.name)) for entry in entries)


def locate(path: str | os.PathLike[str], scratch: Path = Path()) -> tuple[Store, Entry] | None:
    """The checkpoint that `path` is, links to, or is the trainer's file in."""
    text = os.fspath(path).rstrip("/")
    if "://" not in text:
        text = Path(text).expanduser().resolve().as_posix()
    for _ in range(2):
        text, _, name = text.rpartition("/")
        if "://" in text or text.startswith("/") or text[1:2] == ":":
            store = open_store(text, scratch)
            if entry := store.entry(name):
                return store, entry
    return None


def _entries_in(folder: str | os.PathLike[str]) -> tuple[Store, list[Entry]]:
    store = open_store(folder)
    if isinstance(store, LocalStore) and layout.holds_run(store.root) and not store.entries():
        store = LocalStore(store.root / layout.CHECKPOINTS)
    return store, store.entries()
