"""Keeps a sink's slowness and errors away from training."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from stepwatch.core.errors import describe
from stepwatch.core.notices import warn
from stepwatch.core.records import Incident, Row
from stepwatch.core.secrets import scrubbed
from stepwatch.core.sink import RunInfo, Sink

# Waking for every row would take the interpreter lock from the training thread on every step.
POLL_S = 0.25


class SinkWorker:
    """One sink's thread and bounded queues."""

    def __init__(self, sink: Sink, run: RunInfo) -> None:
        self.name = type(sink).__name__
        self.dropped = 0
        self.failures = 0
        self._sink = sink
        # Two queues, so that a flood of rows cannot push out an incident.
        self._rows: deque[Row] = deque(maxlen=sink.queue_size)
        self._incidents: deque[Incident] = deque(maxlen=sink.queue_size)
        self.is_tensorboard = sink._is_tensorboard
        self.takes_files = sink.takes_files
        self._takes_rows = type(sink).write is not Sink.write or "write" in vars(sink)
        self._busy_since: float | None = None
        """When the call under way began, unless it is for a file, which may take long."""
        self._files: deque[tuple[str, Path, Future[bool]]] = deque()
        self._wake = threading.Event()
        self._closing_since: float | None = None
        self._dead = False
        self._thread = threading.Thread(
            target=self._serve, args=(run,), name=f"stepwatch-{self.name}", daemon=True
        )
        self._thread.start()

    def put(self, record: Row | Incident) -> None:
        if isinstance(record, Row) and not self._takes_rows:
            return
        if self._dead:
            self.dropped += 1
            return
        queue: deque[Any] = self._rows if isinstance(record, Row) else self._incidents
        if len(queue) == queue.maxlen:
            if not self.dropped:
                warn(f"the sink {self.name} cannot keep up and drops rows. The run folder has all.")
            self.dropped += 1
        queue.append(record)
        if queue is self._incidents or 2 * len(queue) > self._sink.queue_size:
            self._wake.set()

    def offer_file(self, name: str, path: Path) -> Future[bool]:
        taken: Future[bool] = Future()
        self._files.append((name, path, taken))
        self._wake.set()
        return taken

    def refuse_files_if_stuck(self) -> None:
        """A sink that is down would otherwise hold up whoever waits for its uploads."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._sink.close_timeout_s:
            while offer := self._next_file():
                offer[2].set_result(False)

    def begin_close(self, status: str) -> None:
        self._sink._status = status
        self._closing_since = time.monotonic()
        self._wake.set()

    def finish_close(self) -> None:
        waited = time.monotonic() - (self._closing_since or 0.0)
        self._thread.join(max(0.0, self._sink.close_timeout_s - waited))
        self.dropped += len(self._rows) + len(self._incidents)
        self._rows.clear()
        self._incidents.clear()
        if self._thread.is_alive():
            warn(
                f"the sink {self.name} did not finish within {self._sink.close_timeout_s:g} s and "
                f"missed {self.dropped} records. The run folder has all."
            )

    def _serve(self, run: RunInfo) -> None:
        self._dead = not self._attempt(self._sink.open, run)
        while True:
            self._wake.wait(POLL_S)
            self._wake.clear()
            is_last = self._closing_since is not None
            if not self._dead and (self._rows or self._incidents or not self._takes_rows):
                self._empty(self._rows, self._sink.write)
                self._empty(self._incidents, self._sink.write_incident)
                self._attempt(self._sink.flush)
            while offer := self._next_file():
                name, path, taken = offer
                taken.set_result(
                    not self._dead and self._attempt(self._sink.write_file, name, path)
                )
            if is_last:
                break
        self._attempt(self._sink.close)

    def _next_file(self) -> tuple[str, Path, Future[bool]] | None:
        with contextlib.suppress(IndexError):
            return self._files.popleft()
        return None

    def _empty(self, queue: deque[Any], write: Callable[[Any], None]) -> None:
        for _ in range(len(queue)):
            try:
                record = queue.popleft()
            except IndexError:  # cleared by a close that timed out
                return
            self._attempt(write, record)

    def _attempt(self, method: Callable[..., None], *args: Any) -> bool:
        self._busy_since = None if method == self._sink.write_file else time.monotonic()
        try:
            method(*args)
        except Exception as error:
            self.failures += 1
            if self.failures == 1:
                secrets = self._sink._secrets()
                warn(
                    f"the sink {self.name} failed ({scrubbed(describe(error), secrets)}). "
                    "Training goes on; further failures are only counted, in run.json.",
                    None if secrets else error,
                )
            return False
        finally:
            self._busy_since = None
        return True
