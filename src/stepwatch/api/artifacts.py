"""The files that callbacks write to a run's `artifacts/` folder."""

import gzip
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepwatch.utils.errors import ConfigError
from stepwatch.utils.files import atomic_write


class Artifacts(ABC):
    """`run.artifacts`: writes files atomically, and passes them to the sinks that take files.

    Sinks get rank 0's files at once, and the other ranks' when the run closes. All ranks share the
    folder, so write on one rank or put the rank into the name.

    Attributes:
        folder: `artifacts/` in the run folder.
    """

    folder: Path
    _rank: int

    @contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        """Return a context manager that yields a temporary path for you to write to.

        The file gets its name when the block ends without an error.

        Args:
            name: The path inside `artifacts/`, such as `ema/weights.pt`.
        """
        if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).name:
            raise ConfigError(f"an artifact's name must be a path inside artifacts/, got {name!r}")
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, writer=f"rank{self._rank}") as staged:
            yield staged
        self._publish(path)

    def write(self, name: str, content: str | bytes) -> Path:
        """Write a file, and return its path.

        Args:
            name: The path inside `artifacts/`.
            content: Bytes, or text to write as UTF-8.
        """
        with self.creating(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def copy(self, source: Path, name: str) -> Path:
        """Copy a file, and return the copy's path.

        Args:
            source: The file to copy.
            name: The path inside `artifacts/`. If it ends in `.gz`, the copy is compressed.
        """
        with self.creating(name) as path, Path(source).open("rb") as plain:
            is_packed = name.endswith(".gz")
            with gzip.open(path, "wb", compresslevel=3) if is_packed else path.open("wb") as target:
                shutil.copyfileobj(plain, target)
        return self.folder / name

    @abstractmethod
    def upload(self, source: Path, name: str) -> None:
        """Pass a file from anywhere on this machine to the sinks, without copying it. Rank 0 only.

        Args:
            source: The file. It must stay there until the run has closed.
            name: Its name in the sinks, below the run's name.
        """

    @abstractmethod
    def _publish(self, path: Path) -> None: ...
