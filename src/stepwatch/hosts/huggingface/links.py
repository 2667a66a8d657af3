"""Keeps `checkpoint-<step>` in the trainer's `output_dir`, where `on_save` callbacks look."""

import os
from pathlib import Path

from stepwatch.utils.errors import describe
from stepwatch.utils.files import atomic_write
from stepwatch.utils.messages import warn


def path_of(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}").absolute()


def link(output_dir: str, step: int, checkpoint: str) -> None:
    """A real folder of that name is not stepwatch's, and stays."""
    path = path_of(output_dir, step)
    try:
        if path.is_symlink() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            target = os.path.relpath(Path(checkpoint).resolve(), path.parent.resolve())
            with atomic_write(path) as staged:
                staged.symlink_to(target, target_is_directory=True)
        remove_dangling(output_dir)
    except OSError as error:
        warn(f"could not link {path} to {checkpoint} ({describe(error)})")


def remove_dangling(output_dir: str) -> None:
    for path in Path(output_dir).glob("checkpoint-*"):
        if path.is_symlink() and not path.exists():
            path.unlink(missing_ok=True)
