"""What is known about the checkpoints in one saver's folder. On rank 0 only."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from stepwatch.checkpoint import retention
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Entry, Store, in_order

EVALUATION_CUT = "stepwatch/evaluation_cut"
"""Stands among the scores of a checkpoint whose evaluation a preemption has interrupted."""


class _Notes(NamedTuple):
    scores: dict[str, float]
    is_suspect: bool


class Catalog:
    """Lists a store, and reads each checkpoint's files only once while no other job can write.

    Attributes:
        is_locked: Whether this job holds the folder's lock.
        skipped: Checkpoints that the resume skipped as damaged, suspect or not finite.
        mutex: Keeps the training thread and a save's thread apart.
    """

    def __init__(
        self, store: Store, saver: CheckpointSaver, uploads: Mapping[str, Future[bool]]
    ) -> None:
        self._store, self._saver, self._uploads = store, saver, uploads
        self.is_locked = False
        self.skipped: set[str] = set()
        self.mutex = threading.RLock()
        self._entries: dict[str, Entry | None] = {}
        self._notes: dict[str, _Notes] = {}

    def entries(self) -> list[Entry]:
        if not self.is_locked:
            return self._store.entries()
        with self.mutex:
            known, read = self._entries, self._store.entry
            self._entries = {
                n: known[n] if n in known else read(n) for n in self._store.names(known)
            }
            return in_order(filter(None, self._entries.values()))

    def known_entries(self) -> list[Entry]:
        """For the training thread, which must not wait for a remote store that may be down.

        The lock keeps other jobs out, and each save's own thread lists the store again.
        """
        if isinstance(self._store, LocalStore) or not self.is_locked:
            return self.entries()
        with self.mutex:
            return in_order(filter(None, self._entries.values()))

    def has_seen(self, name: str) -> bool:
        """Whether the last listing had a subfolder of this name, be it a checkpoint or not."""
        return name in self._entries

    def add(self, entry: Entry) -> None:
        """Note a commit, since the store may fail before it is listed again."""
        with self.mutex:
            self._entries[entry.name] = entry
            self.skipped.discard(entry.name)

    def forget(self, name: str) -> None:
        with self.mutex:
            self._entries.pop(name, None)
            self.forget_notes(name)

    def forget_notes(self, name: str) -> None:
        """Its scores or its mark as suspect are about to change."""
        self._notes.pop(name, None)

    def find(self, run_id: str, step: int) -> str | None:
        entries = self._own(self.known_entries(), run_id)
        return next((e.name for e in entries if e.manifest and e.manifest.step == step), None)

    def newest(self, run_id: str) -> Entry | None:
        return next(iter(self._own(self.entries(), run_id)), None)

    def usable_steps(self, run_id: str) -> list[int]:
        return [each.step for each in self.candidates(run_id) if each.is_usable]

    def candidates(self, run_id: str) -> list[retention.Candidate]:
        """Describe a run's checkpoints for retention, from the newest."""
        saved, monitor = [], self._saver.monitor
        for name, manifest, _ in self._own(self.entries(), run_id):
            assert manifest is not None
            scores, is_suspect = self._notes_of(name)
            score, upload = scores.get(monitor or ""), self._uploads.get(name)
            saved.append(
                retention.Candidate(
                    name,
                    manifest.step,
                    manifest.healthy,
                    None if score is None else retention.as_loss(score, self._saver.mode),
                    is_unranked=score is None and EVALUATION_CUT in scores,
                    is_uploading=upload is not None and not upload.done(),
                    is_uploaded=upload is not None and upload.done() and upload.result(),
                    is_suspect=is_suspect,
                )
            )
        return saved

    def _notes_of(self, name: str) -> _Notes:
        notes = self._notes.get(name)
        if notes is None:
            scores = self._store.scores(name) if self._saver.monitor else {}
            notes = self._notes[name] = _Notes(scores, self._store.suspicion(name) is not None)
        return notes

    def _own(self, entries: Sequence[Entry], run_id: str) -> list[Entry]:
        return [
            entry
            for entry in entries
            if entry.manifest
            and entry.manifest.run_id == run_id
            and entry.manifest.weights_only == self._saver.weights_only
            and entry.name not in self.skipped
        ]
