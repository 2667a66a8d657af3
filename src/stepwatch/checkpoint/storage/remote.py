"""Checkpoints at an fsspec URL, where uploading the manifest is the commit."""

import contextlib
import json
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import IO, Any

import fsspec
import psutil

from stepwatch.checkpoint.manifest import MANIFEST
from stepwatch.checkpoint.storage.store import Store
from stepwatch.utils.errors import ConfigError, RunFolderError

_UNFINISHED = ".stepwatch-unfinished"
"""Marks a folder during its upload or deletion. If it has no manifest, it is a leftover."""


class RemoteStore(Store):
    """Files pass through `scratch`, a local folder that all ranks share."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._url = url.rstrip("/")
        self._scratch = scratch
        try:
            self._fs, self._root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"cannot use {url}: {error}") from None

    def names(self, finished: Container[str] = ()) -> list[str]:
        return [name for name in self._folders() if name in finished or not self._is_leftover(name)]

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

    def remove(self, path: str) -> None:
        self._fs.rm_file(self._path(path))

    def put_file(self, path: str, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch.parent) as folder:
            write(Path(folder, "file"))
            self._fs.put_file(str(Path(folder, "file")), self._path(path))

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


RENEW_S = 5.0
_MISSED_RENEWALS = 3


class Lease:
    """A lock file that its holder keeps rewriting. Two jobs that start together can both get it."""

    def __init__(self, fs: Any, path: str, where: str) -> None:
        self._fs = fs
        self._path = path
        if self._is_held():
            raise RunFolderError(f"{where} is in use by a run that is still going")
        self._renew()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="stepwatch-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):
            self._fs.rm_file(self._path)

    def _is_held(self) -> bool:
        """Watch for a renewal. The timestamp's age is useless, as machines' clocks may differ."""
        first = self._read()
        if first is None:
            return False
        if first.get("hostname") == socket.gethostname() and not psutil.pid_exists(first["pid"]):
            return False
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEW_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 10)
            if (latest := self._read()) != first:
                return latest is not None
        return False

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._fs.cat_file(self._path)))
        except (FileNotFoundError, ValueError):
            return None

    def _renew(self) -> None:
        holder = {"hostname": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        self._fs.pipe_file(self._path, json.dumps(holder).encode())

    def _serve(self) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(Exception):  # An outage will show in the next save.
                self._renew()
