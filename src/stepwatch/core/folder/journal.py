"""An append-only file of JSON lines that loses none of them."""

import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwatch.core.folder import strict_json
from stepwatch.core.notices import warn

MAX_WAITING_RECORDS = 2048
MAX_UNWRITTEN_BYTES = 64 << 20
RETRY_S = 1.0
_TAIL_BLOCK = 1 << 16


class Journal:
    """`append` only queues. Whichever thread calls `flush` encodes and writes.

    What the disk refuses stays in memory and is tried again. When that memory is full,
    `append` waits for the disk.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[Mapping[str, Any]] = deque()
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._is_mended = False
        self._error: OSError | None = None

    def append(self, record: Mapping[str, Any]) -> None:
        self._waiting.append(record)
        if len(self._waiting) > MAX_WAITING_RECORDS:
            self.flush()
        if self._error and len(self._unwritten) > MAX_UNWRITTEN_BYTES:
            warn(f"training waits until {self._path} can be written ({self._error})")
            while not self.flush():
                time.sleep(RETRY_S)

    def flush(self) -> bool:
        """Whether everything appended so far is in the file."""
        with self._lock:
            while self._waiting:
                self._unwritten += strict_json.line(self._waiting.popleft())
            try:
                self._write()
            except OSError as error:
                if self._error is None:
                    warn(f"cannot write {self._path} ({error}). Keeping its lines and retrying.")
                self._error = error
                return False
            self._error = None
            return True

    def close(self) -> None:
        if self.flush():
            return
        try:
            with tempfile.NamedTemporaryFile(
                prefix="stepwatch-", suffix=f"-{self._path.name}", delete=False
            ) as rescue:
                rescue.write(self._unwritten)
            warn(f"{self._path} is incomplete ({self._error}). Append {rescue.name} to it.")
        except OSError as error:
            warn(f"{self._path} is incomplete, and its last lines are lost ({error})")

    def _write(self) -> None:
        if not self._unwritten:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Opened anew each time, so that a mount that went away and came back is found again.
        with self._path.open("a+b", buffering=0) as file:
            if not self._is_mended:
                _cut_torn_line(file.fileno())
                self._is_mended = True
            while self._unwritten:
                del self._unwritten[: os.write(file.fileno(), self._unwritten)]


def _cut_torn_line(descriptor: int) -> None:
    """Remove what a kill left of a last line, or our first line would be glued to it."""
    size = end = os.fstat(descriptor).st_size
    while end:
        start = os.lseek(descriptor, max(0, end - _TAIL_BLOCK), os.SEEK_SET)
        newline = os.read(descriptor, end - start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        os.ftruncate(descriptor, end)
