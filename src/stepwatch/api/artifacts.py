"""The files that callbacks leave in a run's `artifacts/`."""

import contextlib
import gzip
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from stepwatch.run_folder import layout
from stepwatch.utils.files import replacing


class Artifacts:
    """Only rank 0 has sinks. It hands over its own files at once, and the others' at the end."""

    def __init__(self, run_dir: Path, run_name: str, offer: Callable[[str, Path], object]) -> None:
        self.folder = run_dir / layout.ARTIFACTS
        self._prefix = f"{run_name}/{layout.ARTIFACTS}"
        self._offer = offer
        self._known = self._files()

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        """Gives a path to write to. The file has its name only once it is whole."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            yield staged
        self._hand_over(path, path.stat().st_mtime_ns)

    def copy(self, source: Path, name: str) -> Path:
        """Compresses it if `name` ends in `.gz`."""
        with self.creating(name) as path, source.open("rb") as plain:
            is_packed = name.endswith(".gz")
            with gzip.open(path, "wb", compresslevel=3) if is_packed else path.open("wb") as target:
                shutil.copyfileobj(plain, target)
        return self.folder / name

    def write(self, name: str, content: str | bytes) -> Path:
        with self.creating(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def hand_over_since(self, moment: float) -> None:
        """What an earlier start left behind, such as the stacks of the hang that ended it."""
        for path, changed_ns in sorted(self._known.items()):
            if changed_ns > moment * 1e9:
                self._hand_over(path, changed_ns)

    def hand_over_the_rest(self) -> None:
        for path, changed_ns in sorted(self._files().items()):
            if self._known.get(path) != changed_ns:
                self._hand_over(path, changed_ns)

    def _hand_over(self, path: Path, changed_ns: int) -> None:
        self._known[path] = changed_ns
        self._offer(f"{self._prefix}/{path.relative_to(self.folder).as_posix()}", path)

    def _files(self) -> dict[Path, int]:
        files = {}
        for path in self.folder.rglob("[!.]*"):
            with contextlib.suppress(OSError):  # Another rank may be renaming it.
                if path.is_file():
                    files[path] = path.stat().st_mtime_ns
        return files
