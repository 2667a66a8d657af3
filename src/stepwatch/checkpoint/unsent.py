"""The newest checkpoint that a remote store did not take, kept in the run folder."""

import contextlib
import shutil
import uuid
from pathlib import Path

from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Entry, Store
from stepwatch.utils.files import link_or_copy
from stepwatch.utils.messages import warn


class Unsent:
    """One saver's checkpoint, until a later save arrives or a launch uploads it. On rank 0 only."""

    def __init__(self, folder: Path) -> None:
        self._local = LocalStore(folder)

    def keep(self, staged: Path, name: str) -> Path:
        self._local.root.mkdir(parents=True, exist_ok=True)
        kept = self._local.commit(staged, name)
        self.drop(spare=name)
        return kept

    def drop(self, since_step: int = 0, spare: str = "") -> None:
        with contextlib.suppress(OSError):
            for name, manifest, _ in self._local.entries():
                if name != spare and (manifest is None or manifest.step >= since_step):
                    self._local.delete(name)
            self._local.root.rmdir()
            self._local.root.parent.rmdir()

    def upload(self, store: Store) -> bool:
        """Commit it to `store`, unless that has moved on since. Return whether it did."""
        name, kept, _ = next(iter(self._local.entries()), Entry("", None))
        if kept is None:
            return False
        stored = (each.manifest for each in store.entries() if each.manifest)
        if any(each.time >= kept.time or each.sequence >= kept.sequence for each in stored):
            return False
        warn(f"uploading {self._local.location(name)}, which an earlier launch could not")
        staged = store.staging(name)
        try:
            shutil.copytree(self._local.local_folder(name), staged, copy_function=link_or_copy)
            store.commit(staged, f"{name}-{uuid.uuid4().hex[:8]}" if store.has(name) else name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        self.drop()
        return True
