"""Keeps a second running job out of a run folder."""

import errno
import os
import sys
from pathlib import Path

from stepwatch.run_folder.layout import LOCK
from stepwatch.utils.errors import FolderInUseError

if sys.platform != "win32":
    import fcntl

# POSIX locks belong to a process, so they cannot separate two runs in the same process.
_held_here: set[tuple[int, Path]] = set()


def is_locked(folder: Path) -> bool:
    """Return whether a job has locked the folder, if its file system has locks. Takes no lock."""
    path = (folder / LOCK).resolve()
    if (os.getpid(), path) in _held_here:  # Closing the file would release our own lock.
        return True
    try:
        with path.open("rb") as file:
            if sys.platform != "win32":
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and os.access(path, os.R_OK)
    return False


class FolderLock:
    """A POSIX lock. Loader workers would inherit a `flock`, and hold it after their parent died."""

    def __init__(self, folder: Path, name: str = LOCK) -> None:
        self._key = (os.getpid(), (folder / name).resolve())
        refusal = FolderInUseError(
            f"{folder} is in use by a run that is still going. "
            "Stop that run, or give this run a different folder."
        )
        if self._key in _held_here:
            raise refusal
        self._file = (folder / name).open("ab")
        try:
            if sys.platform != "win32":
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means that the file system has no locks. Train without one.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise refusal from None
        _held_here.add(self._key)

    def release(self) -> None:
        _held_here.discard(self._key)
        self._file.close()
