"""A folder of checkpoints, wherever it lies."""

import contextlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from stepwatch.checkpoint.manifest import MANIFEST, SCORES, SUSPECT, Manifest, measure, rank_file


class Entry(NamedTuple):
    """A checkpoint of ours. Without a manifest, `fault` says why."""

    name: str
    manifest: Manifest | None
    fault: str | None = None


class Store(ABC):
    """Reading is the same everywhere. How to change a folder safely depends on where it lies."""

    def entries(self) -> list[Entry]:
        """Newest first, after those whose manifest is damaged. Others' folders are left out."""
        found = [entry for name in self.names() if (entry := self.entry(name))]
        return sorted(found, key=lambda e: -e.manifest.sequence if e.manifest else -math.inf)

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
        """Reads every byte, and names the first file that is not as it was written."""
        if entry.manifest is None:
            return entry.fault
        for path, recorded in entry.manifest.files.items():
            try:
                with self.open(entry.name, path) as file:
                    found = measure(file)
            except FileNotFoundError:
                return f"{path} is missing"
            except OSError as error:
                return f"{path} cannot be read ({error})"
            if found["bytes"] != recorded["bytes"]:
                return f"{path} has {found['bytes']} bytes instead of {recorded['bytes']}"
            if found != recorded:
                return f"{path} has a wrong checksum"
        return None

    def scores(self, name: str) -> dict[str, float]:
        with contextlib.suppress(FileNotFoundError, ValueError), self.open(name, SCORES) as file:
            return dict(json.load(file))
        return {}

    def add_score(self, name: str, key: str, value: float) -> None:
        self.put(f"{name}/{SCORES}", json.dumps({**self.scores(name), key: value}).encode())

    def suspicion(self, name: str) -> str | None:
        """Why a guard distrusts this checkpoint, if one does."""
        with contextlib.suppress(FileNotFoundError), self.open(name, SUSPECT) as file:
            return file.read().decode(errors="replace").strip() or "no reason is given"
        return None

    def is_sound(self, entry: Entry) -> bool:
        is_healthy = entry.manifest is not None and entry.manifest.healthy
        return is_healthy and self.suspicion(entry.name) is None and self.damage(entry) is None

    def mark_suspect(self, name: str, reason: str) -> None:
        self.put(f"{name}/{SUSPECT}", f"{reason}\n".encode())

    @abstractmethod
    def names(self) -> list[str]:
        """The folders here, but for those of unfinished saves."""

    @abstractmethod
    def location(self, name: str = "") -> str: ...

    @abstractmethod
    def has(self, name: str, path: str = "") -> bool: ...

    @abstractmethod
    def open(self, name: str, path: str) -> IO[bytes]: ...

    @abstractmethod
    def put(self, path: str, data: bytes) -> None:
        """Write a small file in one step."""

    @abstractmethod
    def lock(self) -> Callable[[], None]:
        """Keep other jobs out, and return what lets them in again."""

    @abstractmethod
    def clear_leftovers(self) -> None:
        """Undo what a killed save or deletion left half done."""

    @abstractmethod
    def staging(self, token: str) -> Path:
        """A local folder for all ranks to write a checkpoint into."""

    @abstractmethod
    def can_replace(self) -> bool:
        """Whether a checkpoint can take another's name with one of them whole at all times."""

    @abstractmethod
    def commit(self, staged: Path, name: str) -> Path:
        """Make a staged folder a checkpoint, in one step. Returns where its local files now are."""

    @abstractmethod
    def point(self, pointer: str, name: str | None) -> None:
        """Make `pointer` lead to a checkpoint, or remove it."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """A checkpoint as a local folder."""
