"""Reading and writing files: atomic writes, and bytes to text."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(
    path: Path, *, writer: object = "new", durable: bool = False, staged: Path | None = None
) -> Iterator[Path]:
    """Yield a hidden path to write to, then rename it, so that nobody ever sees a partial file.

    Processes that may write the same `path` at once must pass different values of `writer`. With
    `durable`, the content is flushed to the disk before the rename. `staged` replaces the hidden
    path, and must be on the same file system.
    """
    staged = staged or path.with_name(f".{writer}.{path.name}")
    try:
        staged.unlink(missing_ok=True)  # A killed process may have left one.
        yield staged
        if durable:
            sync(staged)
        staged.replace(path)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # A file system without hard links, such as a mounted bucket.
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's entries, to the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def decode_text(data: bytes) -> str:
    """Decode a user's file: by its byte order mark, or else as UTF-8, or else as Windows text."""
    # Not a statistical detector: those misread short files that are valid UTF-8.
    from bs4 import UnicodeDammit

    # cp437 has a printable character for every byte, so a comment in another code page is harmless.
    encodings = ["utf-8", "cp1252", "cp437"]
    return (UnicodeDammit(data, user_encodings=encodings).unicode_markup or "") if data else ""


def names_in(folder: Path) -> list[str]:
    """Use this, and not `exists`, to wait for a file that another node creates.

    NFS remembers a failed look-up for up to a minute (`lookupcache` and `acdirmax` in nfs(5)), but
    asks the server whenever a folder is opened.
    """
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []


def exists_now(path: Path) -> bool:
    return path.name in names_in(path.parent)
