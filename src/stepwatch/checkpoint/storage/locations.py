"""Finds the store or the checkpoint that a path or a URL refers to."""

import os
from pathlib import Path

from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Entry, Store


def open_store(location: str | os.PathLike[str], scratch: Path = Path()) -> Store:
    """`scratch` is needed only to write to a URL, or to fetch from it."""
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return LocalStore(Path(text).expanduser().absolute())
    from stepwatch.checkpoint.storage.remote import RemoteStore

    return RemoteStore(text, scratch)


def locate(path: str | os.PathLike[str], scratch: Path = Path()) -> tuple[Store, Entry] | None:
    """Find the checkpoint at `path`, which may also be a link to it or a file directly inside."""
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
