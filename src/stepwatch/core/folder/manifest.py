"""Takes a folder over for one start of a run, and keeps its run.json."""

import contextlib
import importlib.metadata
import itertools
import os
import platform
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepwatch.core.errors import RunFolderError
from stepwatch.core.folder import layout, strict_json
from stepwatch.core.folder.lock import FolderLock
from stepwatch.core.notices import warn


class Manifest:
    """Rank 0's hold on a run folder.

    The folder's records are continued if they are those of `run_id`, and moved aside otherwise.
    """

    def __init__(
        self, folder: Path, run_id: str | None, about: Mapping[str, Any], start: Mapping[str, Any]
    ) -> None:
        self._folder = folder
        with contextlib.ExitStack() as on_failure:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._lock = FolderLock(folder)
                on_failure.callback(self._lock.release)
                earlier = layout.read_manifest(folder) if run_id else None
                self.continues = earlier is not None and earlier.get("run_id") == run_id
                if not self.continues:
                    _move_aside(folder)
                self.run_id = run_id or uuid.uuid4().hex
                self._start = {"time": time.time(), "status": "running", **start}
                self._content = {
                    "format_version": layout.FORMAT_VERSION,
                    "run_id": self.run_id,
                    **about,
                    "starts": [
                        *(earlier["starts"] if earlier and self.continues else []),
                        self._start,
                    ],
                }
                self._write()
                (folder / layout.METRICS).touch()
                (folder / layout.INCIDENTS).touch()
            except OSError as error:
                raise RunFolderError(f"cannot use {folder} as the run folder: {error}") from None
            on_failure.pop_all()

    def close(self, ending: Mapping[str, Any]) -> None:
        self._start.update(ending, end_time=time.time())
        try:
            self._write()
        except OSError as error:
            warn(f"cannot record the end of the run in {self._folder / layout.MANIFEST} ({error})")
        finally:
            self._lock.release()

    def _write(self) -> None:
        staged = self._folder / f".{layout.MANIFEST}.new"
        with staged.open("w", encoding="utf-8") as file:
            file.write(strict_json.dumps(self._content, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        staged.replace(self._folder / layout.MANIFEST)


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("stepwatch", *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _move_aside(folder: Path) -> None:
    # Without a file of ours, folders such as artifacts/ are the user's own.
    if not any((folder / name).exists() for name in (layout.MANIFEST, layout.METRICS)):
        return
    homes = (folder / layout.EARLIER / f"{number:03d}" for number in itertools.count(1))
    home = next(home for home in homes if not home.exists())
    home.mkdir(parents=True)
    for name in layout.RECORDS:
        if (folder / name).exists():
            (folder / name).rename(home / name)
    warn(f"starting afresh; the earlier run's records are now in {home}")
