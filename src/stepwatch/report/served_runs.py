"""Finds the runs under some folders, and keeps what has been read of each."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwatch.report.digest import Digest
from stepwatch.report.summary import Summary, summary_of
from stepwatch.run_folder import layout
from stepwatch.utils.errors import RunFolderError, StepwatchError
from stepwatch.verdict.glance import Glance

_READING_S = 1.0
"""A long run is read in parts, so that its page shows up at once and fills as it goes."""
_UNUSED_S = 3600.0
_SEARCH_SHARE = 0.1
"""The most of its time that the server spends on looking for new runs."""
_OWN_FOLDERS = (layout.CHECKPOINTS, layout.RESUMABLE, *layout.RECORDS, layout.EARLIER, "wandb")


class UnknownRunError(RunFolderError):
    pass


class ServedRuns:
    """A request names a run, never a path. Only a name that the search has found leads to one."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._roots: dict[str, Path] = {}
        for given in folders:
            root = given.expanduser().resolve()
            if not root.is_dir():
                raise RunFolderError(f"{given} is not a folder")
            name = root.name if root.name not in self._roots else f"{root.name}-{len(self._roots)}"
            if root not in self._roots.values():
                self._roots[name] = root
        self._folders: dict[str, Path] = {}
        self._next_search = 0.0
        self._glances: dict[str, Glance] = {}
        self._digests: dict[str, tuple[Digest, float]] = {}

    def summaries(self) -> tuple[list[Summary], dict[str, str]]:
        """Return all runs, and for those that cannot be read, the reason."""
        self._search()
        earlier, self._glances = self._glances, {}
        summaries, unreadable = [], {}
        for name in self._folders:
            try:
                folder = self._folder(name)
                if run := earlier.get(name):
                    run.refresh()
                self._glances[name] = run = run or Glance(folder)
                summaries.append(summary_of(name, run))
            except (StepwatchError, OSError) as error:
                unreadable[name] = str(error)
        return summaries, unreadable

    def digests(self, names: Sequence[str]) -> list[Digest]:
        if not self._folders.keys() >= set(names):
            self._search()
        now = time.monotonic()
        self._digests = {k: v for k, v in self._digests.items() if now - v[1] < _UNUSED_S}
        for name in names:
            folder = self._folder(name)
            # It stays out if this fails, since it may then be half updated.
            digest = self._digests.pop(name)[0] if name in self._digests else Digest(folder)
            digest.refresh(now + _READING_S)
            self._digests[name] = digest, now
        return [self._digests[name][0] for name in names]

    def _folder(self, name: str) -> Path:
        if (folder := self._folders.get(name)) is None:
            raise UnknownRunError("there is no such run under the folders that are served")
        records = (layout.MANIFEST, layout.METRICS, layout.INCIDENTS)
        ranks = folder.glob(f"{layout.RANKS}/*")
        for path in (each / record for each in (folder, *ranks) for record in records):
            if not Path(os.path.realpath(path)).is_relative_to(folder):
                raise RunFolderError(f"{path} is a link that leads out of its run folder")
        return folder

    def _search(self) -> None:
        if (began := time.monotonic()) < self._next_search:
            return
        found: dict[Path, str] = {}
        for name, root in self._roots.items():
            for folder in _runs_under(root):
                is_alone = len(self._roots) == 1 and folder != root
                path = Path("" if is_alone else name, folder.relative_to(root))
                found.setdefault(
                    folder, os.fsencode(path.as_posix()).decode(errors="backslashreplace")
                )
        self._folders = {name: folder for folder, name in found.items()}
        self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE


def _runs_under(root: Path) -> Iterator[Path]:
    """Links to folders are not followed."""
    for folder, inner, files in os.walk(root):
        is_run = layout.MANIFEST in files or (Path(folder) == root and layout.holds_run(root))
        skipped = _OWN_FOLDERS if is_run else ()
        inner[:] = sorted(
            each for each in inner if not each.startswith(".") and each not in skipped
        )
        if is_run:
            yield Path(folder)
