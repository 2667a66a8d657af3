"""One save: every rank writes, all must succeed, and rank 0 commits."""

import json
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from stepwatch.api.host import Ranks
from stepwatch.api.records import Checkpoint
from stepwatch.checkpoint.manifest import MANIFEST, Manifest, measure
from stepwatch.utils.errors import CheckpointError, describe
from stepwatch.utils.files import atomic_write, sync
from stepwatch.utils.messages import warn


class Payload(Protocol):
    """The content of one save. Every rank makes its own, at a point that can be resumed from."""

    is_copy: bool
    """Whether it has its own copy of the state, so that it can be written in the background."""

    about: Mapping[str, Any]
    """The manifest's `host`, `entry`, `shapes` and `tied`."""

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        """Write this rank's files into the staging `folder`. After an error it is called again.

        `location` is where the checkpoint will be once it is committed. The result is this rank's
        note, as JSON: `healthy`, its own `files`, and whatever `finish` needs.
        """

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        """Complete the staging folder. Called on rank 0, once all ranks have written."""


T = TypeVar("T")

RETRY_WAITS_S = (0.5, 2.0)
_NOTE_POLL_S = 0.02
_ORPHANED_WAIT_S = 30.0


class SaveAbandoned(CheckpointError):
    """This rank has left a save whose collectives the others still wait in, so the run must end."""


def retried(action: Callable[[], T]) -> T:
    for wait_s in RETRY_WAITS_S:
        try:
            return action()
        except Exception:
            time.sleep(wait_s)
    return action()


class SaveJob:
    """One save in progress. `commit` turns the staging folder into a checkpoint.

    A background thread must not use collectives, so each rank reports its result in a small file,
    its note, in the staging folder. Rank 0 commits as soon as it has all notes. The other ranks
    learn the outcome in `wait`.
    """

    def __init__(
        self,
        payload: Payload,
        manifest: Manifest,
        ranks: Ranks,
        *,
        staged: Path,
        location: str,
        commit: Callable[[Path, bool], str],
    ) -> None:
        self.location = location
        self.id = manifest.id
        self.checkpoint: Checkpoint | None = None
        """Set by the commit on rank 0, and by `wait` on the other ranks."""
        self._payload = payload
        self._manifest = manifest
        self._ranks = ranks
        self._staged = staged
        self._commit = commit
        self._own_fault: str | None = None
        self._fault: str | None = None
        self._has_written, self._given_up = threading.Event(), threading.Event()
        notes = None if payload.is_copy else self._write_blocking()
        self._thread = threading.Thread(target=self._run, args=(notes,), name="stepwatch-save")
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> str | None:
        """Wait until the save ends, and return the cause if it failed. Call on all ranks."""
        self._has_written.wait()
        faults = self._ranks.gather(self._own_fault)
        if faults:
            self._given_up.set()
        self._thread.join()
        if faults:
            return str(next(iter(faults.values())))
        self._fault, committed = self._ranks.on_rank_zero(lambda: (self._fault, self.checkpoint))
        self.checkpoint = Checkpoint(*committed) if committed else None
        return self._fault

    def wait_alone(self) -> str | None:
        """Wait without a collective. After an exception, other ranks may never finish writing."""
        self._has_written.wait()
        self._thread.join(_ORPHANED_WAIT_S)
        self._given_up.set()
        self._thread.join()
        return self._own_fault or self._fault

    def _write_blocking(self) -> list[dict[str, Any]]:
        """A trainer's own save uses collectives, so if one rank fails, all ranks retry."""
        for wait_s in (*RETRY_WAITS_S, None):
            notes = list(self._ranks.gather(self._attempt(self._write)).values())
            if wait_s is None or not any("fault" in note for note in notes):
                break
            time.sleep(wait_s)
        return notes

    def _write(self) -> dict[str, Any]:
        self._staged.mkdir(parents=True, exist_ok=True)
        note = self._payload.write(self._staged, self.location)
        return {**note, "files": {name: _synced(self._staged / name) for name in note["files"]}}

    def _attempt(self, write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return write()
        except SaveAbandoned:
            raise
        except Exception as error:
            rank = f"on rank {self._ranks.rank}, " * (self._ranks.world_size > 1)
            return {"fault": f"{rank}{_cause(error, self._staged)}"}

    def _run(self, notes: list[dict[str, Any]] | None) -> None:
        try:
            own = self._write_in_background() if notes is None else {}
        finally:
            self._has_written.set()
        if self._ranks.rank:
            return
        parts = notes or [own, *map(self._await_note, range(1, self._ranks.world_size))]
        failed = next((part for part in parts if "fault" in part), None)
        self._fault = (failed or self._attempt(lambda: self._finish_and_commit(parts))).get("fault")
        if self._fault:
            warn(f"could not save {self.location}: {self._fault}")
        shutil.rmtree(self._staged, ignore_errors=True)

    def _write_in_background(self) -> dict[str, Any]:
        note = self._attempt(lambda: retried(self._write))
        if self._ranks.rank:
            written = self._attempt(lambda: retried(lambda: self._write_note(note)))
            note = note if "fault" in note else written
        self._own_fault = note.get("fault")
        return note

    def _note_path(self, rank: int) -> Path:
        return self._staged / f".note-{rank}"

    def _write_note(self, note: dict[str, Any]) -> dict[str, Any]:
        with atomic_write(self._note_path(self._ranks.rank)) as staged:
            staged.write_text(json.dumps(note))
        return note

    def _await_note(self, rank: int) -> dict[str, Any]:
        while True:
            try:
                note = dict(json.loads(self._note_path(rank).read_bytes()))
                self._note_path(rank).unlink()
            except OSError:
                if self._given_up.wait(_NOTE_POLL_S):
                    return {"fault": f"rank {rank} did not finish writing its files"}
            else:
                return note

    def _finish_and_commit(self, notes: list[dict[str, Any]]) -> dict[str, Any]:
        is_healthy = all(note["healthy"] for note in notes)
        retried(lambda: self._write_manifest(notes, is_healthy))
        location, manifest = self._commit(self._staged, is_healthy), self._manifest
        self.checkpoint = Checkpoint(manifest.step, location, manifest.weights_only, is_healthy)
        return {}

    def _write_manifest(self, notes: list[dict[str, Any]], healthy: bool) -> None:
        staged = self._staged
        self._payload.finish(staged, notes)
        files = {name: record for note in notes for name, record in note["files"].items()}
        for path in sorted(staged.rglob("*")):
            name = path.relative_to(staged).as_posix()
            if path.is_dir():
                sync(path)
            elif name not in files and name != MANIFEST:
                files[name] = _synced(path)
        (staged / MANIFEST).write_bytes(
            replace(self._manifest, files=files, healthy=healthy).encode()
        )
        sync(staged / MANIFEST)
        sync(staged)


def _synced(path: Path) -> dict[str, Any]:
    sync(path)
    with path.open("rb") as file:
        return measure(file)


def _cause(error: BaseException, folder: Path) -> str:
    """Describe the underlying `OSError`, since `torch.save` hides a full disk in its own error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    try:
        room = f"{shutil.disk_usage(folder.parent).free / 1e9:.1f} GB are free there"
    except OSError:
        room = "the folder cannot be reached"
    return f"{describe(cause or error)}; {room}"
