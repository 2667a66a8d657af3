"""Checkpoints at an fsspec URL, where uploading the manifest is the commit."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import IO, Any, Self, cast

import fsspec

from stepwatch.checkpoint.manifest import MANIFEST
from stepwatch.checkpoint.storage.lease import Lease
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.store import Entry, Store, Unreachable
from stepwatch.utils.errors import ConfigError, describe

_UNFINISHED = ".stepwatch-unfinished"
"""Marks a folder during its upload or deletion. If it has no manifest, it is a leftover."""


class RemoteStore(Store):
    """Files pass through `scratch`, a local folder. Each node may have its own."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._url = url.rstrip("/")
        self.scratch = scratch
        try:
            fs, self._root = fsspec.core.url_to_fs(self._url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"cannot use {url}: {error}") from None
        self._fs = _Translating(fs)

    def names(self, finished: Container[str] = ()) -> list[str]:
        return [name for name in self._folders() if name in finished or not self._is_leftover(name)]

    def location(self, name: str = "") -> str:
        return f"{self._url}/{name}".rstrip("/")

    def has(self, name: str, path: str = "") -> bool:
        return bool(self._fs.exists(self._path(name, path)))

    def open(self, name: str, path: str) -> IO[bytes]:
        return cast(IO[bytes], _Translating(self._fs.open(self._path(name, path), "rb")))

    def put(self, path: str, data: bytes) -> None:
        self._make_parent(self._path(path))
        self._fs.pipe_file(self._path(path), data)

    def remove(self, path: str) -> None:
        self._fs.rm_file(self._path(path))

    def put_file(self, path: str, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch.parent) as folder:
            write(Path(folder, "file"))
            self._fs.put_file(str(Path(folder, "file")), self._path(path))

    def lock(self) -> Callable[[], None]:
        path = self._path(".stepwatch-lock")
        self._make_parent(path)
        lease = Lease(self._fs, path, self._url)

        def release() -> None:
            lease.release()
            shutil.rmtree(self.scratch, ignore_errors=True)

        return release

    def clear_leftovers(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in filter(self._is_leftover, self._folders()):
            self.delete(name)

    def staging(self, token: str) -> Path:
        return self.scratch / f"staging-{token}"

    def can_replace(self) -> bool:
        return False

    def announce(self, name: str) -> None:
        self.put(f"{name}/{_UNFINISHED}", b"")

    def send(self, staged: Path, name: str, path: str) -> None:
        self._make_parent(self._path(name, path))
        self._fs.put_file(str(staged / path), self._path(name, path))

    def listing(self, name: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._fs.find(self._path(name), maxdepth=1)]

    def commit(self, staged: Path, name: str, sent: Container[str] = ()) -> Path:
        self.announce(name)
        paths = [
            each.relative_to(staged).as_posix() for each in staged.rglob("*") if each.is_file()
        ]
        for path in sorted(paths, key=MANIFEST.__eq__):
            if path not in sent:
                self.send(staged, name, path)
        with contextlib.suppress(OSError):  # Beside a manifest, it means nothing.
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
        with contextlib.suppress(OSError):  # Only some stores have real folders.
            self._fs.rm(self._path(name), recursive=True)

    def local_folder(self, name: str) -> Path:
        return self.scratch / f"fetched-{name}"

    def files_to_fetch(self, entry: Entry) -> dict[str, Mapping[str, Any] | None]:
        """The manifest does not list itself, nor the files that were added after the commit."""
        return dict.fromkeys(self.listing(entry.name)) | super().files_to_fetch(entry)

    def fetch_file(self, name: str, path: str, recorded: Mapping[str, Any] | None) -> str | None:
        folder = self.local_folder(name)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            self._fs.get_file(self._path(name, path), str(folder / path))
        except FileNotFoundError:
            return f"{path} is missing"
        return LocalStore(folder.parent).fetch_file(folder.name, path, recorded)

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


class _Translating:
    """Wraps a file system or a file, since each backend has errors of its own, like botocore."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return functools.partial(self._call, found) if callable(found) else found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (FileNotFoundError, NotADirectoryError):
            raise
        except Exception as error:
            raise Unreachable(describe(error)) from None
