"""Keeps a sink's slowness and errors away from training."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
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
HURRIED_WAIT_S = 15.0
"""After a crash or a preemption. torchrun and Slurm kill what is left after 30 s."""
_NOTICE_AT_CLOSE_S, _NOTICE_OF_SILENCE_S = 5.0, 30.0


class _Offer(NamedTuple):
    name: str
    path: Path
    since: float
    taken: Future[bool]


class SinkWorker:
    """One sink's thread and bounded queues."""

    def __init__(self, sink: Sink, run: RunInfo) -> None:
        self.name = type(sink).__name__
        self.dropped = 0
        self.failures = 0
        self.sink = sink
        # Two queues, so that a flood of rows cannot push out an incident.
        self._rows: deque[Row] = deque(maxlen=sink.queue_size)
        self._incidents: deque[Incident] = deque(maxlen=sink.queue_size)
        self.takes_files = sink.takes_files
        self._takes_rows = type(sink).write is not Sink.write or "write" in vars(sink)
        self._busy_since: float | None = None
        """When the call under way began, unless it is for a file, which may take long."""
        self._files: deque[_Offer] = deque()
        self._uploading_until = 0.0
        self._is_silence_told = False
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
        self._tell_of_silence()
        queue: deque[Any] = self._rows if isinstance(record, Row) else self._incidents
        if len(queue) == queue.maxlen:
            if not self.dropped:
                warn(f"the sink {self.name} cannot keep up and drops rows. The run folder has all.")
            self.dropped += 1
        queue.append(record)
        if queue is self._incidents or 2 * len(queue) > self.sink.queue_size:
            self._wake.set()

    def offer_file(self, name: str, path: Path) -> Future[bool]:
        now = time.monotonic()
        if path.is_dir():  # Checkpoints that wait for a slow sink would fill the disk.
            self._withdraw(lambda old: now - old.since > UPLOAD_WAIT_S and old.path.is_dir())
        offer = _Offer(name, path, now, Future())
        self._files.append(offer)
        self._wake.set()
        return offer.taken

    def begin_close(self, status: str) -> None:
        self.sink.run_status = status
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
        self.dropped += len(self._rows) + len(self._incidents)
        self._rows.clear()
        self._incidents.clear()
        self._withdraw(lambda _: True)
        if self._thread.is_alive():
            self.failures += 1
            warn(
                f"the sink {self.name} did not finish in time, and may lack what it was working on "
                f"and {self.dropped} more record(s). The run folder has all."
            )

    def _deadline(self, began: float) -> float:
        """An upload may take long. A sink that is stuck in another call has used up its time."""
        most_s = UPLOAD_WAIT_S if self.sink.run_status in ENDED_WELL else HURRIED_WAIT_S
        since = time.monotonic() if self._files else max(began, self._uploading_until)
        since = min(since, self._busy_since or math.inf)
        return min(began + most_s, since + min(self.sink.close_timeout_s, most_s))

    def _tell_of_silence(self) -> None:
        since = self._busy_since
        if since and not self._is_silence_told and time.monotonic() - since > _NOTICE_OF_SILENCE_S:
            self._is_silence_told = True
            warn(
                f"the sink {self.name} has not answered for {_NOTICE_OF_SILENCE_S:g} s, so its "
                "server may be down. Training goes on."
            )

    def _withdraw(self, is_chosen: Callable[[_Offer], bool]) -> None:
        for offer in filter(is_chosen, list(self._files)):
            with contextlib.suppress(ValueError):  # The sink has just begun with it.
                self._files.remove(offer)
                self.dropped += 1
                offer.taken.set_result(False)

    def _serve(self, run: RunInfo) -> None:
        self._dead = not self._attempt(self.sink.open, run)
        while True:
            self._wake.wait(POLL_S)
            self._wake.clear()
            is_last = self._closing_since is not None
            if not self._dead and (self._rows or self._incidents or not self._takes_rows):
                self._empty(self._rows, self.sink.write)
                self._empty(self._incidents, self.sink.write_incident)
                self._attempt(self.sink.flush)
            while self._files:
                self._upload_next()
            if is_last:
                break
        self._attempt(self.sink.close)

    def _upload_next(self) -> None:
        self._uploading_until = math.inf
        with contextlib.suppress(IndexError):  # It was withdrawn.
            name, path, _, taken = self._files.popleft()
            taken.set_result(not self._dead and self._attempt(self.sink.write_file, name, path))
        self._uploading_until = time.monotonic()

    def _empty(self, queue: deque[Any], write: Callable[[Any], None]) -> None:
        for _ in range(len(queue)):
            try:
                record = queue.popleft()
            except IndexError:  # cleared by a close that timed out
                return
            self._attempt(write, record)

    def _attempt(self, method: Callable[..., None], *args: Any) -> bool:
        self._busy_since = None if method == self.sink.write_file else time.monotonic()
        try:
            method(*args)
        except Exception as error:
            self.failures += 1
            if self.failures == 1:
                secrets = self.sink.secret_values()
                warn(
                    f"the sink {self.name} failed ({scrubbed(describe(error), secrets)}). "
                    "Training goes on; further failures are only counted, in run.json.",
                    None if secrets else error,
                )
            return False
        finally:
            self._busy_since = None
        return True
