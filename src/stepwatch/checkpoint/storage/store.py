"""The base class of a folder of checkpoints, local or remote."""

import contextlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from stepwatch.checkpoint.manifest import (
    ENDING,
    MANIFEST,
    SCORES,
    SUSPECT,
    Ending,
    Manifest,
    measure,
    rank_file,
)


class Unreachable(OSError):
    """A remote store has failed to answer. That says nothing about the files in it."""


class Entry(NamedTuple):
    """A stepwatch checkpoint in a store. If its manifest cannot be read, `fault` says why."""

    name: str
    manifest: Manifest | None
    fault: str | None = None


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda e: -e.manifest.sequence if e.manifest else -math.inf)


class Store(ABC):
    """A folder of checkpoints. This class reads and verifies, and subclasses change it safely."""

    def entries(self) -> list[Entry]:
        """List the checkpoints: those with a damaged manifest, then the others from the newest.

        Folders that are not stepwatch checkpoints are ignored.
        """
        return in_order(entry for name in self.names() if (entry := self.entry(name)))

    def entry(self, name: str) -> Entry | None:
        try:
            with self.open(name, MANIFEST) as file:
                return Entry(name, Manifest.decode(file.read(), self.location(name)))
        except (FileNotFoundError, NotADirectoryError):
            fault = f"{MANIFEST} is missing"
        except (ValueError, TypeError) as error:
            fault = f"{MANIFEST} is damaged ({error})"
        return Entry(name, None, fault) if self.has(name, rank_file(0)) else None

    def damage(self, entry: Entry) -> str | None:
        """Verify every file's checksum. Describe the first damaged file, or return `None`."""
        if entry.manifest is None:
            return entry.fault
        faults = (self.file_damage(entry.name, *each) for each in entry.manifest.files.items())
        return next(filter(None, faults), None)

    def file_damage(self, name: str, path: str, recorded: Mapping[str, Any]) -> str | None:
        try:
            with self.open(name, path) as file:
                found = measure(file)
        except FileNotFoundError:
            return f"{path} is missing"
        except Unreachable:
            raise
        except OSError as error:
            return f"{path} cannot be read ({error})"
        if found["bytes"] != recorded["bytes"]:
            return f"{path} has {found['bytes']} bytes instead of {recorded['bytes']}"
        return None if found == recorded else f"{path} has a wrong checksum"

    def files_to_fetch(self, entry: Entry) -> dict[str, Mapping[str, Any] | None]:
        """Return what `fetch_file` takes for each of a checkpoint's files."""
        return dict(entry.manifest.files if entry.manifest else {})

    def fetch_file(self, name: str, path: str, recorded: Mapping[str, Any] | None) -> str | None:
        """Make a file available in `local_folder`, verify it, and describe any damage."""
        return self.file_damage(name, path, recorded) if recorded else None

    def fetch(self, entry: Entry) -> str | None:
        """Like `fetch_file`, for a whole checkpoint."""
        faults = (self.fetch_file(entry.name, *e) for e in self.files_to_fetch(entry).items())
        return next(filter(None, faults), None) if entry.manifest else entry.fault

    def scores(self, name: str) -> dict[str, float]:
        with contextlib.suppress(FileNotFoundError, ValueError), self.open(name, SCORES) as file:
            return dict(json.load(file))
        return {}

    def add_score(self, name: str, key: str, value: float) -> None:
        self.put(f"{name}/{SCORES}", json.dumps({**self.scores(name), key: value}).encode())

    def ending(self, name: str) -> Ending | None:
        unreadable = contextlib.suppress(FileNotFoundError, ValueError, TypeError)
        with unreadable, self.open(name, ENDING) as file:
            return Ending(**json.load(file))
        return None

    def mark_ending(self, name: str, ending: Ending) -> None:
        self.put(f"{name}/{ENDING}", json.dumps(ending._asdict()).encode())

    def suspicion(self, name: str) -> str | None:
        """Return why a guard marked this checkpoint as suspect, or `None` if none did."""
        with contextlib.suppress(FileNotFoundError), self.open(name, SUSPECT) as file:
            return file.read().decode(errors="replace").strip() or "no reason is given"
        return None

    def is_usable(self, entry: Entry) -> bool:
        is_healthy = entry.manifest is not None and entry.manifest.healthy
        return is_healthy and self.suspicion(entry.name) is None and self.damage(entry) is None

    def mark_suspect(self, name: str, reason: str) -> None:
        self.put(f"{name}/{SUSPECT}", f"{reason}\n".encode())

    def unmark_suspect(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.remove(f"{name}/{SUSPECT}")

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def names(self, finished: Container[str] = ()) -> list[str]:
        """List the subfolders, except those of unfinished saves. `finished` ones need no check."""

    @abstractmethod
    def location(self, name: str = "") -> str: ...

    @abstractmethod
    def has(self, name: str, path: str = "") -> bool: ...

    @abstractmethod
    def open(self, name: str, path: str) -> IO[bytes]: ...

    @abstractmethod
    def put(self, path: str, data: bytes) -> None:
        """Write a small file atomically."""

    @abstractmethod
    def put_file(self, path: str, write: Callable[[Path], None]) -> None:
        """Write a file of any size atomically. `write` takes a local path."""

    def free_pointer(self, pointer: str) -> None:  # noqa: B027
        """Make room for a link such as `latest`, if copying the folder has made it a folder."""

    @abstractmethod
    def lock(self) -> Callable[[], None]:
        """Lock the folder against other jobs, and return a function that unlocks it."""

    @abstractmethod
    def clear_leftovers(self) -> None:
        """Clean up after a save or a deletion that was killed."""

    @abstractmethod
    def staging(self, token: str) -> Path:
        """Return a local folder for the ranks to write a checkpoint into."""

    @abstractmethod
    def can_replace(self) -> bool:
        """Whether a checkpoint can be replaced while the old or the new one stays complete."""

    @abstractmethod
    def commit(self, staged: Path, name: str, sent: Container[str] = ()) -> Path:
        """Atomically turn a staging folder into a checkpoint. Return where its local files are.

        `sent` has the files that have been through `send`.
        """

    def announce(self, name: str) -> None:  # noqa: B027
        """Say that files are about to be sent, so that a later launch can clear them away."""

    def send(self, staged: Path, name: str, path: str) -> None:  # noqa: B027
        """Any rank may upload a staged file ahead of the commit."""

    @abstractmethod
    def listing(self, name: str) -> list[str]:
        """Return the names in a subfolder as they are now, whoever has written them."""

    @abstractmethod
    def point(self, pointer: str, name: str | None) -> None:
        """Point a link such as `latest` at a checkpoint. If `name` is `None`, remove the link."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def local_folder(self, name: str) -> Path:
        """Return where a checkpoint's files are once they are fetched."""
