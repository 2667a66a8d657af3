"""Reading and writing files: atomic writes, and bytes to text."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, *, writer: object = "new") -> Iterator[Path]:
    """Gives a hidden path to write to. `writer` keeps apart those who may write at once."""
    staged = path.with_name(f".{writer}.{path.name}")
    try:
        yield staged
        staged.replace(path)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()


def sync(path: Path) -> None:
    """Put a file's content, or a folder's names, on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
