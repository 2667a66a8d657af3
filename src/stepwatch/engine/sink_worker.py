"""Runs each sink on its own thread, so that a slow or failing sink cannot affect training."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.api.records import ENDED_WELL, Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.run_folder.writer import POLL_S
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn
from stepwatch.utils.secrets import scrubbed

UPLOAD_WAIT_S = 600.0
ABORT_WAIT_S = 15.0
"""The longest wait after a crash or a preemption. torchrun and Slurm kill the job after 30 s."""
RETRY_S, _LONGEST_RETRY_S = 1.0, 60.0
_FLUSH_EVERY = 1000
_NOTICE_AT_CLOSE_S, _STUCK_AFTER_S = 5.0, 30.0
_NOTHING_LOST = "The run folder still has every record."


class _Upload(NamedTuple):
    name: str
    path: Path
    since: float
    taken: Future[bool]


class SinkWorker:
    """One sink's thread and bounded queues."""

    def __init__(
        self, sink: Sink, run: RunInfo, read_rows: Callable[[range], Iterable[Row]]
    ) -> None:
        """`read_rows` returns the sink's rows of some steps, from the run folder."""
        self.name = type(sink).__name__
        self.dropped = 0
        self.failures = 0
        self._status = "running"
        run = run._replace(status=lambda: self._status)
        self.sink = sink
        # Two queues, so that a flood of rows cannot push out an incident.
        self._rows: deque[Row] = deque(maxlen=sink.queue_size)
        self._incidents: deque[Incident] = deque(maxlen=sink.queue_size)
        self.takes_files = sink.takes_files
        self._takes_rows = type(sink).write is not Sink.write or "write" in vars(sink)
        self._busy_since: float | None = None
        """When the sink's current call began. `None` during uploads, which may take long."""
        self._files: deque[_Upload] = deque()
        self._uploading_until = 0.0
        self._has_warned_stuck = False
        self._wake = threading.Event()
        self._closing_since: float | None = None
        self._is_open, self._is_behind = False, True
        self._failed_at = self._retry_s = 0.0
        self._read_rows = read_rows
        self._missed: range | None = None
        self._lock = threading.Lock()
        self._thread = threading.Thread(
            target=self._serve, args=(run,), name=f"stepwatch-{self.name}", daemon=True
        )
        self._thread.start()

    def put(self, record: Row | Incident) -> None:
        if isinstance(record, Row) and not self._takes_rows:
            return
        self._warn_if_stuck()
        queue: deque[Any] = self._rows if isinstance(record, Row) else self._incidents
        if len(queue) == queue.maxlen and not (queue is self._rows and self._leave_to_folder()):
            if not self.dropped:
                warn(f"the sink {self.name} cannot keep up and drops rows. {_NOTHING_LOST}")
            self.dropped += 1
        queue.append(record)
        if queue is self._incidents or 2 * len(queue) > self.sink.queue_size:
            self._wake.set()

    def _leave_to_folder(self) -> bool:
        """Until the sink is open, note the row that is pushed out, to read it again later."""
        with self._lock:
            if self._is_behind:
                step = self._rows[0].step
                self._missed = range(self._missed.start if self._missed else step, step + 1)
            return self._is_behind

    def offer_file(self, name: str, path: Path) -> Future[bool]:
        now = time.monotonic()
        if path.is_dir():  # Checkpoints that wait for a slow sink would fill the disk.
            self._cancel_uploads(lambda old: now - old.since > UPLOAD_WAIT_S and old.path.is_dir())
        offer = _Upload(name, path, now, Future())
        self._files.append(offer)
        self._wake.set()
        return offer.taken

    def begin_close(self, status: str) -> None:
        self._status = status
        self._closing_since = time.monotonic()
        self._wake.set()

    def finish_close(self) -> None:
        assert self._closing_since is not None
        notice_at = self._closing_since + _NOTICE_AT_CLOSE_S
        while self._thread.is_alive() and time.monotonic() < self._deadline(self._closing_since):
            if time.monotonic() > notice_at:
                notice_at = math.inf
                warn(f"the run folder is complete; waiting for the sink {self.name}")
            self._thread.join(POLL_S / 5)
        self.dropped += len(self._rows) + len(self._incidents) + len(self._missed or ())
        self._rows.clear()
        self._incidents.clear()
        self._cancel_uploads(lambda _: True)
        if self._thread.is_alive():
            self.failures += 1
            warn(
                f"the sink {self.name} did not finish in time, and may have lost the record it was "
                f"writing and {self.dropped} more. {_NOTHING_LOST}"
            )

    def _deadline(self, began: float) -> float:
        """When to stop waiting. Uploads extend the wait, and a call that is stuck shortens it."""
        most_s = UPLOAD_WAIT_S if self._status in ENDED_WELL else ABORT_WAIT_S
        since = time.monotonic() if self._files else max(began, self._uploading_until)
        since = min(since, self._busy_since or math.inf)
        return min(began + most_s, since + min(self.sink.close_timeout_s, most_s))

    def _warn_if_stuck(self) -> None:
        since = self._busy_since
        if since and not self._has_warned_stuck and time.monotonic() - since > _STUCK_AFTER_S:
            self._has_warned_stuck = True
            warn(
                f"the sink {self.name} has not answered for {_STUCK_AFTER_S:g} s, so its "
                "server may be down. Training continues."
            )

    def _cancel_uploads(self, is_chosen: Callable[[_Upload], bool]) -> None:
        for offer in filter(is_chosen, list(self._files)):
            with contextlib.suppress(ValueError):  # The sink has just started this upload.
                self._files.remove(offer)
                self.dropped += 1
                offer.taken.set_result(False)

    def _serve(self, run: RunInfo) -> None:
        self._open(run)
        while True:
            self._wake.wait(POLL_S)
            self._wake.clear()
            is_last = self._closing_since is not None
            waited_s = time.monotonic() - self._failed_at
            if not self._is_open and waited_s >= (RETRY_S if is_last else self._retry_s):
                self._open(run)
            if self._is_open and (self._rows or self._incidents or not self._takes_rows):
                self._write_queued(self._rows, self.sink.write)
                self._write_queued(self._incidents, self.sink.write_incident)
                self._attempt(self.sink.flush)
            while self._files and (self._is_open or is_last):
                self._upload_next()
            if is_last:
                break
        self._attempt(self.sink.close)

    def _open(self, run: RunInfo) -> None:
        self._is_open = self._attempt(self.sink.open, run)
        if not self._is_open:
            self._failed_at = time.monotonic()
            self._retry_s = min(max(2 * self._retry_s, RETRY_S), _LONGEST_RETRY_S)
            return
        while True:
            with self._lock:
                missed, self._missed = self._missed, None
                self._is_behind = missed is not None
            if missed is None:
                break
            self._attempt(self._catch_up, missed)
        if self._retry_s:
            warn(f"the sink {self.name} has connected, and gets the records that it has missed")

    def _catch_up(self, steps: range) -> None:
        for count, row in enumerate(self._read_rows(steps), start=1):
            self._attempt(self.sink.write, row)
            if count % _FLUSH_EVERY == 0:
                self._attempt(self.sink.flush)

    def _upload_next(self) -> None:
        self._uploading_until = math.inf
        with contextlib.suppress(IndexError):  # The upload was cancelled.
            name, path, _, taken = self._files.popleft()
            is_stored = False
            try:
                is_stored = self._is_open and self.sink.write_file(name, path) is not False
            except Exception as error:
                self._count_failure(error)
            taken.set_result(is_stored)
        self._uploading_until = time.monotonic()

    def _write_queued(self, queue: deque[Any], write: Callable[[Any], None]) -> None:
        for _ in range(len(queue)):
            try:
                record = queue.popleft()
            except IndexError:  # cleared by a close that timed out
                return
            self._attempt(write, record)

    def _attempt(self, method: Callable[..., object], *args: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            method(*args)
        except Exception as error:
            self._count_failure(error)
            return False
        finally:
            self._busy_since = None
        return True

    def _count_failure(self, error: Exception) -> None:
        self.failures += 1
        if self.failures == 1:
            secrets = self.sink.secret_values()
            warn(
                f"the sink {self.name} failed ({scrubbed(describe(error), secrets)}). "
                f"Training continues{', and it is tried again' * (not self._is_open)}. "
                "Its further failures are only counted in run.json.",
                None if secrets else error,
            )
