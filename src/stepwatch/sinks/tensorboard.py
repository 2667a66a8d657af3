"""Event files for TensorBoard."""

import contextlib
import time
from pathlib import Path
from typing import Any

from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.run_folder import layout
from stepwatch.utils.configurable import UserPath
from stepwatch.utils.imports import require_extra


class TensorBoard(Sink):
    """Writes TensorBoard event files, with metrics as scalars and incidents as text.

    It needs the `tensorboard` extra. The local metrics of other ranks go to `rank<r>/` subfolders.
    """

    # Importing TensorBoard, which `open` does, can outlast a short run.
    close_timeout_s = 30.0
    takes_local_metrics = True

    log_dir: UserPath | None = None
    """The folder for the event files. By default `tensorboard/` in the run folder."""

    def __post_init__(self) -> None:
        require_extra("tensorboard", "tensorboard")
        self._writer: Any = None
        self._is_checked = False

    def open(self, run: RunInfo) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        log_dir = self.log_dir or run.folder / layout.TENSORBOARD
        if run.rank:
            log_dir /= f"rank{run.rank}"
        # TensorBoard reads files in name order, and the names have the time only to the second.
        if any(log_dir.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
            time.sleep(1.01 - time.time() % 1)
        self._start_file(log_dir)
        # Makes TensorBoard forget the steps that this launch is about to repeat. Its reader takes
        # the first such event that it sees for the run's start, so there are two.
        for _ in range(2 if run.first_step else 0):
            self._add(run.first_step + 1, 0.0, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Row) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in row.metrics.items()]
        self._add(row.step, row.time, summary={"value": values})

    def write_incident(self, incident: Incident) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        summary = text_pb(f"incidents/{incident.kind}", incident.message)
        self._add(incident.step, incident.time, summary=summary)

    def flush(self) -> None:
        self._is_checked = False
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _start_file(self, log_dir: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        earlier = set(log_dir.glob("events.*"))
        self._writer = EventFileWriter(str(log_dir), max_queue_size=256)
        self._file = max(set(log_dir.glob("events.*")) - earlier)

    def _add(self, step: int, wall_time: float, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if not self._is_checked and not self._file.exists():  # Its folder has been deleted.
            with contextlib.suppress(Exception):
                self._writer.close()
            self._start_file(self._file.parent)
        self._is_checked = True
        self._writer.add_event(Event(step=step, wall_time=wall_time, **content))
