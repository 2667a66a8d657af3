"""Checkpoints on a file system, where a rename is the commit."""

import os
import shutil
import uuid
from collections.abc import Callable, Container
from pathlib import Path
from typing import IO

from stepwatch.checkpoint.storage.store import Store
from stepwatch.run_folder.lock import FolderLock
from stepwatch.utils.files import atomic_write, names_in, sync

_STAGING, _TRASH, _REPLACED = ".stepwatch-staging-", ".stepwatch-trash-", ".stepwatch-replaced-"


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, finished: Container[str] = ()) -> list[str]:
        if not self.root.is_dir():
            return []
        with os.scandir(self.root) as listed:
            folders = {each.name for each in listed if each.is_dir(follow_symlinks=False)}
        # A checkpoint that was being replaced stays valid until its replacement is in place.
        superseded = {_REPLACED + name for name in folders}
        return sorted(
            name for name in folders - superseded if not name.startswith((_STAGING, _TRASH))
        )

    def location(self, name: str = "") -> str:
        return str(self.root / name)

    def has(self, name: str, path: str = "") -> bool:
        return os.path.lexists(self.root / name / path)

    def open(self, name: str, path: str) -> IO[bytes]:
        return (self.root / name / path).open("rb")

    def put(self, path: str, data: bytes) -> None:
        self.put_file(path, lambda staged: staged.write_bytes(data))

    def remove(self, path: str) -> None:
        (self.root / path).unlink()

    def put_file(self, path: str, write: Callable[[Path], object]) -> None:
        # Not staged inside the checkpoint, which a sink or the user may be copying.
        staged = self.staging(f"{uuid.uuid4().hex}-{Path(path).name}")  # torch.save needs a suffix.
        with atomic_write(self.root / path, durable=True, staged=staged):
            write(staged)

    def free_pointer(self, pointer: str) -> None:
        entry = None if (self.root / pointer).is_symlink() else self.entry(pointer)
        if entry is None or entry.manifest is None:
            return
        twins = [e for e in self.entries() if e.manifest == entry.manifest and e.name != pointer]
        if any(self.damage(each) is None for each in twins):
            self.delete(pointer)
        else:
            (self.root / pointer).rename(self.root / f"{pointer}-ba{entry.manifest.step}")

    def lock(self) -> Callable[[], None]:
        self.root.mkdir(parents=True, exist_ok=True)
        return FolderLock(self.root, ".stepwatch-lock").release

    def clear_leftovers(self) -> None:
        for path in list(self.root.glob(".stepwatch-*-*")):
            original = path.with_name(path.name.removeprefix(_REPLACED))
            if path.name.startswith(_REPLACED) and not original.exists():
                path.rename(original)
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def staging(self, token: str) -> Path:
        return self.root / f"{_STAGING}{token}"

    def can_replace(self) -> bool:
        return True

    def commit(self, staged: Path, name: str, sent: Container[str] = ()) -> Path:
        target, replaced = self.root / name, self.root / f"{_REPLACED}{name}"
        if staged.exists():  # It is already renamed if only the sync below is being retried.
            if os.path.lexists(target):
                target.rename(replaced)
            staged.rename(target)
        sync(self.root)
        shutil.rmtree(replaced, ignore_errors=True)
        return target

    def point(self, pointer: str, name: str | None) -> None:
        link = self.root / pointer
        if name is None:
            link.unlink(missing_ok=True)
            return
        link.parent.mkdir(parents=True, exist_ok=True)
        target = os.path.relpath(self.root / name, link.parent)
        with atomic_write(link) as staged:
            try:
                staged.symlink_to(target, target_is_directory=True)
            except OSError:  # A file system without links.
                staged.write_text(target)

    def delete(self, name: str) -> None:
        # Rename first, or a kill would leave something that looks like a damaged checkpoint.
        shutil.rmtree((self.root / name).rename(self.root / f"{_TRASH}{name}"))

    def listing(self, name: str) -> list[str]:
        return names_in(self.root / name)

    def local_folder(self, name: str) -> Path:
        return self.root / name
