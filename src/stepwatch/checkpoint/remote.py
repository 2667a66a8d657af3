"""Checkpoints behind an fsspec URL, where the manifest's upload is the commit."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

import fsspec

from stepwatch.checkpoint.lease import Lease
from stepwatch.checkpoint.manifest import MANIFEST
from stepwatch.checkpoint.store import Store
from stepwatch.core.errors import ConfigError

_UNFINISHED = ".stepwatch-unfinished"
"""In a folder that is being uploaded or deleted. With no manifest beside it, that is a leftover."""


class RemoteStore(Store):
    """Files pass through `scratch`, a local folder that all ranks share."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._url = url.rstrip("/")
        self._scratch = scratch
        try:
            self._fs, self._root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"cannot use {url}: {error}") from None

    def names(self) -> list[str]:
        return [name for name in self._folders() if not self._is_leftover(name)]

    def location(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def has(self, name: str, path: str = "") -> bool:
        return bool(self._fs.exists(self._path(name, path)))

    def open(self, name: str, path: str) -> IO[bytes]:
        file: IO[bytes] = self._fs.open(self._path(name, path), "rb")
        return file

    def put(self, path: str, data: bytes) -> None:
        self._make_parent(self._path(path))
        self._fs.pipe_file(self._path(path), data)

    def lock(self) -> Callable[[], None]:
        path = self._path(".stepwatch-lock")
        self._make_parent(path)
        lease = Lease(self._fs, path, self._url)

        def release() -> None:
            lease.release()
            shutil.rmtree(self._scratch, ignore_errors=True)

        return release

    def clear_leftovers(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        for name in filter(self._is_leftover, self._folders()):
            self.delete(name)

    def staging(self, token: str) -> Path:
        return self._scratch / f"staging-{token}"

    def can_replace(self) -> bool:
        return False

    def commit(self, staged: Path, name: str) -> Path:
        self.put(f"{name}/{_UNFINISHED}", b"")
        files = [path for path in staged.rglob("*") if path.is_file()]
        for file in sorted(files, key=lambda path: path == staged / MANIFEST):
            target = self._path(name, file.relative_to(staged).as_posix())
            self._make_parent(target)
            self._fs.put_file(str(file), target)
        self._fs.rm_file(self._path(name, _UNFINISHED))
        return staged

    def point(self, pointer: str, name: str | None) -> None:
        if name is not None:
            self.put(pointer, name.encode())
        elif self.has(pointer):
            self._fs.rm_file(self._path(pointer))

    def delete(self, name: str) -> None:
        marker, manifest = self._path(name, _UNFINISHED), self._path(name, MANIFEST)
        self._fs.pipe_file(marker, b"")
        for path in sorted(
            self._fs.find(self._path(name)), key=lambda p: (p != manifest, p == marker)
        ):
            self._fs.rm_file(path)
        with contextlib.suppress(OSError, ValueError):  # Only some stores have real folders.
            self._fs.rm(self._path(name), recursive=True)

    def fetch(self, name: str) -> Path:
        folder = self._scratch / f"fetched-{name}"
        for path in self._fs.find(self._path(name)):
            target = folder / Path(path).relative_to(self._path(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(path, str(target))
        return folder

    def _path(self, *parts: str) -> str:
        return "/".join([self._root, *filter(None, parts)])

    def _make_parent(self, path: str) -> None:
        # On an object store this would try to create the bucket.
        if not getattr(self._fs, "async_impl", False):
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _folders(self) -> list[str]:
        try:
            listed = self._fs.ls(self._root, detail=True)
        except FileNotFoundError:
            return []
        paths = (each["name"].rstrip("/") for each in listed if each["type"] == "directory")
        return sorted(path.rpartition("/")[2] for path in paths)

    def _is_leftover(self, name: str) -> bool:
        return self.has(name, _UNFINISHED) and not self.has(name, MANIFEST)
