"""The files that callbacks leave in a run's `artifacts/`."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from pathlib import Path

from stepwatch.core.folder import layout
from stepwatch.core.notices import warn

_UPLOAD_WAIT_S, _HURRIED_WAIT_S = 600.0, 30.0


class Artifacts:
    """Only rank 0 has sinks. It hands over its own files at once, and the others' at the end."""

    def __init__(
        self,
        run_dir: Path,
        run_name: str,
        offer: Callable[[str, Path], futures.Future[bool] | None],
        wait: Callable[[Collection[futures.Future[bool]], float], bool],
    ) -> None:
        self.folder = run_dir / layout.ARTIFACTS
        self._prefix = f"{run_name}/{layout.ARTIFACTS}"
        self._offer, self._wait = offer, wait
        self._known = self._files()
        self._uploads: list[futures.Future[bool]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[Path]:
        """Gives a path to write to. The file has its name only once it is whole."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{path.name}")
        try:
            yield unfinished
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        self._hand_over(path)

    def write(self, name: str, content: str | bytes) -> Path:
        with self.creating(name) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def hand_over_the_rest(self, *, is_in_a_hurry: bool) -> None:
        for path, changed in sorted(self._files().items()):
            if self._known.get(path) != changed:
                self._hand_over(path)
        seconds = _HURRIED_WAIT_S if is_in_a_hurry else _UPLOAD_WAIT_S
        if not self._wait(self._uploads, seconds):
            warn(f"artifacts that no sink took are in {self.folder}")

    def _hand_over(self, path: Path) -> None:
        with self._lock:
            self._known[path] = path.stat().st_mtime_ns
            name = f"{self._prefix}/{path.relative_to(self.folder).as_posix()}"
            if upload := self._offer(name, path):
                self._uploads = [*(each for each in self._uploads if not each.done()), upload]

    def _files(self) -> dict[Path, int]:
        files = {}
        for path in self.folder.rglob("[!.]*"):
            with contextlib.suppress(OSError):  # Another rank may be renaming it.
                if path.is_file():
                    files[path] = path.stat().st_mtime_ns
        return files
