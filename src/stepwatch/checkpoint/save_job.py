"""One save: every rank writes and uploads its part, all must succeed, and rank 0 commits."""

import contextlib
import functools
import itertools
import json
import shutil
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Checkpoint
from stepwatch.checkpoint.disks import Disks
from stepwatch.checkpoint.manifest import MANIFEST, Manifest, measure
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Store, Unreachable
from stepwatch.engine.waiting import patiently
from stepwatch.utils.errors import CheckpointError, describe
from stepwatch.utils.files import sync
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
_NOTE, _NOTE_POLL_S = ".note-", 0.02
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
    its note. Rank 0 commits as soon as it has all notes. The other ranks learn the outcome in
    `wait`.
    """

    def __init__(
        self,
        payload: Payload,
        manifest: Manifest,
        ranks: Ranks,
        *,
        store: Store,
        name: str,
        disks: Disks,
        commit: Callable[[Path, bool, Container[str]], str],
    ) -> None:
        self.location = store.location(name)
        self.id = manifest.id
        self.checkpoint: Checkpoint | None = None
        """Set by the commit on rank 0, and by `wait` on the other ranks."""
        self._payload = payload
        self._manifest = manifest
        self._ranks = ranks
        self._store, self._name, self._disks = store, name, disks
        self._staged = staged = store.staging(manifest.id)
        self._notes_at = (
            (LocalStore(staged.parent), staged.name) if disks.are_one else (store, name)
        )
        self._commit = commit
        self._own_fault: str | None = None
        self._fault: str | None = None
        self._has_written, self._given_up = threading.Event(), threading.Event()
        note = None if payload.is_copy else self._write_blocking()
        self._thread = threading.Thread(target=self._run, args=(note,), name="stepwatch-save")
        self._thread.start()

    @property
    def has_news(self) -> bool:
        """Whether this rank knows how the save has ended."""
        return bool(self._own_fault) if self._ranks.rank else not self._thread.is_alive()

    def wait(self) -> str | None:
        """Wait until the save ends, and return the cause if it failed. Call on all ranks."""
        patiently(self._ranks, self._has_written.wait)
        faults = self._ranks.gather(self._own_fault)
        if faults:
            self._given_up.set()
        patiently(self._ranks, self._thread.join)
        if self._ranks.rank and self._disks.is_leader:
            shutil.rmtree(self._staged, ignore_errors=True)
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

    def _write_blocking(self) -> dict[str, Any]:
        """A trainer's own save uses collectives, so if one rank fails, all ranks retry."""
        for wait_s in (*RETRY_WAITS_S, None):
            notes = self._ranks.gather(self._attempt(self._write))
            failed = next((note for note in notes.values() if "fault" in note), None)
            if not failed:
                own = notes[self._ranks.rank]
                return {**own, "files": [*own["files"], *self._share_of_trainers_files(notes)]}
            if wait_s is not None:
                time.sleep(wait_s)
        return dict(failed or {})

    def _share_of_trainers_files(self, notes: Mapping[int, Mapping[str, Any]]) -> list[str]:
        staged, disks = self._staged, self._disks
        found = (each for each in staged.rglob("*") if each.is_file()) if disks.is_leader else None
        own = found and {each.relative_to(staged).as_posix(): each.stat().st_size for each in found}
        taken = {path for note in notes.values() for path in note["files"]}
        by_leader = self._ranks.gather(own)
        for leader in (each for each in by_leader if each < disks.peers[0]):
            taken.update(by_leader[leader])  # A trainer may write one file on every node.
        return disks.share({k: v for k, v in by_leader[disks.peers[0]].items() if k not in taken})

    def _write(self) -> dict[str, Any]:
        self._staged.mkdir(parents=True, exist_ok=True)
        return self._payload.write(self._staged, self.location)

    def _deliver(self, note: dict[str, Any] | None) -> dict[str, Any]:
        store, name = self._store, self._name
        is_up = self._ranks.rank != 0 or self._reaches_store(lambda: store.announce(name))
        note = note or self._write()
        files = {path: _synced(self._staged / path) for path in note["files"]}

        def send(path: str) -> bool:
            upload = functools.partial(store.send, self._staged, name, path)
            # Without a shared disk, the caller tries again.
            request = functools.partial(retried, upload) if self._disks.are_one else upload
            return is_up and self._reaches_store(request)

        return {**note, "files": files, "sent": list(itertools.takewhile(send, files))}

    def _reaches_store(self, request: Callable[[], None]) -> bool:
        """If rank 0 sees all files, its commit sends those that are left, or else keeps them."""
        try:
            request()
        except Unreachable:
            if not self._disks.are_one:
                raise
            return False
        return True

    def _attempt(self, write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return write()
        except SaveAbandoned:
            raise
        except Exception as error:
            rank = f"on rank {self._ranks.rank}, " * (self._ranks.world_size > 1)
            return {"fault": f"{rank}{_cause(error, self._staged)}"}

    def _run(self, written: dict[str, Any] | None) -> None:
        try:
            own = self._deliver_and_tell(written)
        finally:
            self._has_written.set()
        if self._ranks.rank:
            return
        parts = [own] if written and "fault" in written else [own, *self._await_notes()]
        failed = next((part for part in parts if "fault" in part), None)
        self._fault = (failed or self._attempt(lambda: self._finish_and_commit(parts))).get("fault")
        if self._fault:
            warn(f"could not save {self.location}: {self._fault}")
        shutil.rmtree(self._staged, ignore_errors=True)

    def _deliver_and_tell(self, written: dict[str, Any] | None) -> dict[str, Any]:
        if written and "fault" in written:  # All ranks know of it.
            self._own_fault = written["fault"]
            return written
        note = self._attempt(lambda: retried(lambda: self._deliver(written)))
        if self._ranks.rank:
            told = self._attempt(lambda: retried(lambda: self._write_note(note)))
            note = note if "fault" in note else told
        self._own_fault = note.get("fault")
        return note

    def _write_note(self, note: dict[str, Any]) -> dict[str, Any]:
        store, name = self._notes_at
        store.put(f"{name}/{_NOTE}{self._ranks.rank}", json.dumps(note).encode())
        return note

    def _await_notes(self) -> list[dict[str, Any]]:
        (store, name), others = self._notes_at, range(1, self._ranks.world_size)
        notes: dict[int, dict[str, Any]] = {}
        while len(notes) < len(others):
            asked = time.monotonic()
            with contextlib.suppress(OSError):
                arrived = set(store.listing(name))
                for rank in (each for each in others if f"{_NOTE}{each}" in arrived):
                    with store.open(name, f"{_NOTE}{rank}") as file:
                        note = json.load(file)
                    store.remove(f"{name}/{_NOTE}{rank}")
                    notes[rank] = note
            # Ask a slow store less often.
            nap_s = min(max(_NOTE_POLL_S, 10 * (time.monotonic() - asked)), 2.0)
            if len(notes) < len(others) and self._given_up.wait(nap_s):
                break
        return [
            notes.get(r) or {"fault": f"rank {r} did not finish writing its files"} for r in others
        ]

    def _finish_and_commit(self, notes: list[dict[str, Any]]) -> dict[str, Any]:
        is_healthy = all(note["healthy"] for note in notes)
        retried(lambda: self._write_manifest(notes, is_healthy))
        sent = {path for note in notes for path in note["sent"]}
        location, manifest = self._commit(self._staged, is_healthy, sent), self._manifest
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
    if isinstance(cause, Unreachable):
        return str(cause)
    try:
        room = f"{shutil.disk_usage(folder.parent).free / 1e9:.1f} GB are free there"
    except OSError:
        room = "the folder cannot be reached"
    return f"{describe(cause or error)}; {room}"
