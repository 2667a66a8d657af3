"""Checkpoints that a remote store did not take, kept in the run folder. On rank 0 only."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

import xxhash

from stepwatch.checkpoint import retention
from stepwatch.checkpoint.manifest import MANIFEST, Manifest
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Store
from stepwatch.run_folder import layout
from stepwatch.utils.files import link_or_copy
from stepwatch.utils.messages import warn


class Unsent:
    """The newest and the best of one store's, until that store answers again."""

    def __init__(self, run_dir: Path, store: Store, saver: CheckpointSaver) -> None:
        self.folder = run_dir / layout.UNSENT / xxhash.xxh32_hexdigest(store.location().encode())
        self._local, self._store, self._saver = LocalStore(self.folder), store, saver

    def keep(self, staged: Path, name: str, run_id: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._local.has(name):  # It may be another run's, or this one's best.
            name = f"{name}-{uuid.uuid4().hex[:8]}"
        kept = self._local.commit(staged, name)
        own = [
            retention.Candidate(each, step, True, self._loss(each))
            for each, step in self._steps(run_id).items()
        ]
        best = retention.best(own, self._saver.keep_best)
        self._drop(each.name for each in own if each.name != name and each not in best)
        return kept

    def distrust(self, run_id: str, since_step: int) -> None:
        self._drop(name for name, step in self._steps(run_id).items() if step >= since_step)

    def catch_up(self) -> bool:
        """Upload those that are still of use to the store, and return whether there were any."""
        has_uploaded = False
        for name, kept in self._manifests().items():
            stored = [each.manifest for each in self._store.entries() if each.manifest]
            later = [each for each in stored if each.time >= kept.time]
            # A resume takes the highest sequence number, which must stay the latest checkpoint's.
            is_last = all(each.sequence < kept.sequence for each in stored)
            is_scored = self._loss(name) is not None and all(e.id != kept.id for e in stored)
            is_newest = is_last and not later
            may_be_best = is_scored and bool(later) and not is_last
            if is_newest or may_be_best:
                self._upload(name)
                has_uploaded = True
            elif all(each.run_id != kept.run_id for each in later):
                continue  # Another run has taken over the store.
            self._drop([name])
        return has_uploaded

    def _upload(self, name: str) -> None:
        store, token = self._store, uuid.uuid4().hex[:8]
        warn(f"uploading {self._local.location(name)}, which its save could not")
        staged = store.staging(token)
        try:
            shutil.copytree(self.folder / name, staged, copy_function=link_or_copy)
            store.commit(staged, f"{name}-{token}" if store.has(name) else name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _manifests(self) -> dict[str, Manifest]:
        return {name: manifest for name, manifest, _ in self._local.entries() if manifest}

    def _steps(self, run_id: str) -> dict[str, int]:
        return {
            name: each.step for name, each in self._manifests().items() if each.run_id == run_id
        }

    def _loss(self, name: str) -> float | None:
        score = self._local.scores(name).get(self._saver.monitor or "")
        return None if score is None else retention.as_loss(score, self._saver.mode)

    def _drop(self, names: Iterable[str]) -> None:
        with contextlib.suppress(OSError):
            for name in names:
                self._local.delete(name)
            self.folder.rmdir()
            self.folder.parent.rmdir()


def tell_of_others(run_dir: Path, known: Iterable[Unsent]) -> None:
    """Name the unsent checkpoints of stores that this launch does not use."""
    folders = [each.folder for each in known]
    for manifest in sorted(run_dir.glob(f"{layout.UNSENT}/*/*/{MANIFEST}")):
        if manifest.parents[1] not in folders:
            warn(
                f"{manifest.parent} never reached its save_folder, which this launch does not "
                "use. To resume from it, copy it into this launch's folder of checkpoints."
            )
