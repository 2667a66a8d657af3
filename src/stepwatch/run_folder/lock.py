"""Keeps a second live job out of a run folder."""

import errno
import os
import sys
from pathlib import Path

from stepwatch.run_folder.layout import LOCK
from stepwatch.utils.errors import RunFolderError

if sys.platform != "win32":
    import fcntl

# POSIX locks belong to a process, so they cannot keep apart two runs within one.
_held_here: set[tuple[int, Path]] = set()


def is_locked(folder: Path) -> bool:
    """Whether a job holds the folder, as far as its file system tells. This takes no lock."""
    path = (folder / LOCK).resolve()
    if (os.getpid(), path) in _held_here:  # Closing the file would give our own lock up.
        return True
    try:
        with path.open("rb") as file:
            if sys.platform != "win32":
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and os.access(path, os.R_OK)
    return False


class FolderLock:
    """Not `flock`: loader workers would inherit that, and hold it after their parent was killed."""

    def __init__(self, folder: Path, name: str = LOCK) -> None:
        self._key = (os.getpid(), (folder / name).resolve())
        refusal = RunFolderError(
            f"{folder} is in use by a run that is still going. "
            "Close that one, or give this one a folder of its own."
        )
        if self._key in _held_here:
            raise refusal
        self._file = (folder / name).open("ab")
        try:
            if sys.platform != "win32":
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks, which is no reason not to train.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise refusal from None
        _held_here.add(self._key)

    def release(self) -> None:
        _held_here.discard(self._key)
        self._file.close()
