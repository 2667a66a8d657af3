"""Writes a file so that no reader, and no kill, ever finds a part of it."""

import contextlib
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
