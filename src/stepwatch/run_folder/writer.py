"""Writes one rank's rows and incidents in the background."""

import itertools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stepwatch.api.records import Incident, Row
from stepwatch.run_folder import layout, strict_json
from stepwatch.run_folder.readers import read_lines
from stepwatch.utils.messages import warn

MAX_WAITING_RECORDS = 2048
MAX_UNWRITTEN_BYTES = 64 << 20
RETRY_S = 1.0
# Waking for every row would take the interpreter lock from the training thread on every step.
POLL_S = 0.25
_TAIL_BLOCK = 1 << 16


class JsonLinesFile:
    """Appends records to a JSON Lines file. `append` only queues, and `flush` encodes and writes.

    Lines that cannot be written stay in memory and are retried. Beyond `MAX_UNWRITTEN_BYTES` of
    them, `append` blocks until the disk works again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: deque[Mapping[str, Any]] = deque()
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._is_tail_checked = False
        self._exists = path.exists()
        self.has_vanished = False
        """Set when the file was found to be gone, and was created again."""
        self.start = 0
        """Where this launch's lines begin."""
        self._error: OSError | None = None

    def append(self, record: Mapping[str, Any]) -> None:
        self._waiting.append(record)
        if len(self._waiting) > MAX_WAITING_RECORDS:
            self.flush()
        if self._error and len(self._unwritten) > MAX_UNWRITTEN_BYTES:
            warn(f"training waits until {self._path} can be written ({self._error})")
            while not self.flush():
                time.sleep(RETRY_S)

    def flush(self, *, even_if_empty: bool = False) -> bool:
        """Write the queued records, and return whether all of them are now in the file."""
        with self._lock:
            while self._waiting:
                self._unwritten += _encode(self._waiting.popleft())
            try:
                if self._unwritten or even_if_empty:
                    self._write()
            except OSError as error:
                if self._error is None:
                    warn(f"cannot write {self._path} ({error}). Keeping its lines and retrying.")
                self._error = error
                return False
            self._error = None
            return True

    def read_again(self) -> Iterator[dict[str, Any]]:
        """Yield this launch's records."""
        self.flush()
        return read_lines(self._path, self.start)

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
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self.has_vanished, self.start = self.has_vanished or self._exists, 0
        # Reopen the file each time, so that writing works again after a remount.
        with self._path.open("a+b", buffering=0) as file:
            if not self._is_tail_checked:
                _remove_partial_line(file.fileno())
                self._is_tail_checked = self._exists = True
                self.start = os.fstat(file.fileno()).st_size
            while self._unwritten:
                del self._unwritten[: os.write(file.fileno(), self._unwritten)]


def _remove_partial_line(descriptor: int) -> None:
    """Remove an incomplete last line that a kill left, or the next line would be joined to it."""
    size = end = os.fstat(descriptor).st_size
    while end:
        start = os.lseek(descriptor, max(0, end - _TAIL_BLOCK), os.SEEK_SET)
        newline = os.read(descriptor, end - start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        os.ftruncate(descriptor, end)


class FolderWriter:
    """Writes one rank's metrics and incidents.

    Each line of metrics.jsonl repeats its step's earlier values, so readers need only the last
    line.
    """

    def __init__(self, folder: Path, rank: int, resumed_step: int | None) -> None:
        self._metrics = JsonLinesFile(layout.rank_folder(folder, rank) / layout.METRICS)
        self._incidents = JsonLinesFile(layout.rank_folder(folder, rank) / layout.INCIDENTS)
        self._folder = folder
        self._resumed_step = resumed_step
        self._last_line: dict[str, Any] = {}
        self._earlier_line: dict[str, Any] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="stepwatch-folder", daemon=True)
        self._thread.start()

    def write(self, row: Row) -> None:
        if row.step == self._resumed_step:
            row = row._replace(metrics=self._rename_changed_scores(row))
        is_same_step = self._last_line.get("step") == row.step
        earlier = self._last_line if is_same_step else {"step": row.step, "time": row.time}
        self._last_line = {**earlier, **row.metrics}
        self._metrics.append(self._last_line)

    def write_incident(self, incident: Incident) -> None:
        # Write it immediately: the process often ends right after an incident.
        self._incidents.append(strict_json.plain(incident._asdict()))
        self._incidents.flush()

    def read_again(self, steps: range) -> Iterator[Row]:
        """Yield this launch's rows of some steps, one for each. Any thread may call this."""
        lines = itertools.takewhile(lambda e: e["step"] < steps.stop, self._metrics.read_again())
        for step, same_step in itertools.groupby(lines, lambda each: each["step"]):
            if step in steps:
                metrics = strict_json.restore_floats(list(same_step)[-1])
                yield Row(metrics.pop("step"), metrics.pop("time"), metrics)

    def take_loss(self, *, looks: bool) -> bool:
        """Return whether the metrics have vanished since the last call, as far as writes show."""
        if looks:
            self._metrics.flush(even_if_empty=True)
        if not self._metrics.has_vanished:
            return False
        self._metrics.has_vanished = False
        return True

    def flush(self) -> None:
        self._metrics.flush()
        self._incidents.flush()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._metrics.close()
        self._incidents.close()

    def _rename_changed_scores(self, row: Row) -> dict[str, float]:
        """Move a changed `eval/` score of the resumed step to `eval/again/`, to keep the first one.

        A later launch may evaluate other weights, such as the best ones, at its first step.
        """
        if self._earlier_line is None:
            self._earlier_line = {}
            for line in read_lines(self._folder / layout.METRICS):
                if line["step"] == row.step:
                    self._earlier_line = self._last_line = line
        return {
            key.replace("eval/", "eval/again/", 1)
            if key.startswith("eval/") and self._earlier_line.get(key, value) != value
            else key: value
            for key, value in row.metrics.items()
        }

    def _serve(self) -> None:
        while not self._closing.wait(POLL_S):
            self.flush()


def _encode(record: Mapping[str, Any]) -> bytes:
    """Encode one line of strict JSON. The `json` module takes ten times as long on a row."""
    from pydantic_core import to_json

    try:
        return to_json(record, inf_nan_mode="strings") + b"\n"
    except ValueError:  # Such as a file name that is not valid Unicode.
        return strict_json.dumps(record).encode() + b"\n"
