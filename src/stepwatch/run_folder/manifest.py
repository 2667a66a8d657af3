"""Claims a run folder for one launch, and writes its run.json."""

import contextlib
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stepwatch.run_folder import layout, strict_json
from stepwatch.run_folder.lock import FolderLock
from stepwatch.utils.errors import RunFolderError
from stepwatch.utils.files import atomic_write
from stepwatch.utils.messages import warn


class Manifest:
    """Locks a run folder and keeps its run.json current. Only rank 0 has one.

    If the folder has records of `run_id`, the launch continues them. Any other records move to
    `earlier/`. Without `resume`, records are continued only if this same launch wrote them.
    """

    def __init__(
        self,
        folder: Path,
        run_id: str | None,
        about: Mapping[str, Any],
        start: Mapping[str, Any],
        *,
        resume: bool,
    ) -> None:
        self._folder = folder
        self._start = {"time": time.time(), "status": "running", **start}
        with contextlib.ExitStack() as on_failure:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._lock = FolderLock(folder)
                on_failure.callback(self._lock.release)
                self._earlier = earlier = self._prepare_folder(run_id, resume)
                self.continues = earlier is not None
                starts = earlier["starts"] if earlier else []
                self.delivered_until = max(map(_delivered_until, starts), default=0.0)
                """The sinks have received every artifact that is older than this time."""
                self.run_id = run_id if run_id and (resume or starts) else uuid.uuid4().hex
                self._content = {
                    "format_version": layout.FORMAT_VERSION,
                    "run_id": self.run_id,
                    **about,
                    "settings": about["settings"] or (earlier or {}).get("settings", {}),
                    "starts": [*starts, self._start],
                }
                self._write()
                (folder / layout.METRICS).touch()
                (folder / layout.INCIDENTS).touch()
            except OSError as error:
                raise RunFolderError(f"cannot use {folder} as the run folder: {error}") from None
            on_failure.pop_all()

    def record_end(self, ending: Mapping[str, Any]) -> None:
        self.record({**ending, "end_time": time.time()})

    def close(self, sinks: Sequence[Mapping[str, Any]]) -> None:
        try:
            self.record({"sinks": sinks})
        finally:
            self._lock.release()

    def write_anew(self) -> None:
        """The folder has been deleted, and the lock with it."""
        self._lock.release()
        with contextlib.suppress(OSError, RunFolderError):
            self._lock = FolderLock(self._folder)
        self.record({})

    def withdraw(self) -> None:
        """Leave run.json as this launch found it."""
        if self._earlier and self._earlier["starts"]:
            self._content = self._earlier

    def record(self, fields: Mapping[str, Any]) -> None:
        """Add fields to this launch's entry."""
        self._start.update(fields)
        try:
            self._write()
        except OSError as error:
            warn(f"cannot update {self._folder / layout.MANIFEST} ({error})")

    def _prepare_folder(self, run_id: str | None, resume: bool) -> dict[str, Any] | None:
        """Move other runs' records out and this run's back in. Return its run.json so far."""
        folder = self._folder
        try:
            found = layout.read_manifest(folder) if run_id else None
        except layout.DamagedManifestError as error:
            kept = (folder / layout.MANIFEST).replace(folder / f"{layout.MANIFEST}.damaged")
            warn(f"{error}. It is kept as {kept.name}, and the new one lacks the earlier launches.")
            found = {"run_id": run_id, "starts": []}
        if found and found.get("run_id") == run_id:
            launches = [start.get("launch_id") for start in found["starts"]]
            if resume or launches[-1:] == [self._start["launch_id"]]:
                return found
        _move_aside(folder)
        # Another launch, perhaps only an evaluation, may have moved this run to earlier/.
        for archive in sorted(folder.glob(f"{layout.EARLIER}/*")) if run_id and resume else ():
            with contextlib.suppress(RunFolderError):
                found = layout.read_manifest(archive)
                if found and found.get("run_id") == run_id:
                    _move_records(archive, folder)
                    with contextlib.suppress(OSError):
                        archive.rmdir()
                    return found
        return None

    def _write(self) -> None:
        path = self._folder / layout.MANIFEST
        with atomic_write(path, durable=True) as staged:
            staged.write_text(strict_json.dumps(self._content, indent=2) + "\n", encoding="utf-8")


def _delivered_until(start: Mapping[str, Any]) -> float:
    if "sinks" not in start or any(each["dropped"] or each["failures"] for each in start["sinks"]):
        return 0.0
    return float(start["end_time"])


def _move_aside(folder: Path) -> None:
    if not layout.holds_run(folder):
        return
    archive = layout.next_numbered(folder / layout.EARLIER)
    archive.mkdir(parents=True)
    _move_records(folder, archive)
    warn(f"the records of an earlier run were moved to {archive}")


def _move_records(source: Path, target: Path) -> None:
    for name in layout.RECORDS:
        if (source / name).exists():
            (source / name).rename(target / name)
