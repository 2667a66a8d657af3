"""Writes one rank's rows and incidents in the background."""

import threading
from pathlib import Path
from typing import Any

from stepwatch.core.folder import layout, strict_json
from stepwatch.core.folder.journal import Journal
from stepwatch.core.folder.readers import read_lines
from stepwatch.core.records import Incident, Row
from stepwatch.core.sink_worker import POLL_S


class FolderWriter:
    """Each line of metrics.jsonl holds all that its step has so far, so the last one can stand."""

    def __init__(self, folder: Path, rank: int, resumed_step: int | None) -> None:
        self._metrics = Journal(layout.rank_folder(folder, rank) / layout.METRICS)
        self._incidents = Journal(layout.rank_folder(folder, rank) / layout.INCIDENTS)
        self._folder = folder
        self._resumed_step = resumed_step
        self._last_line: dict[str, Any] = {}
        self._earlier_line: dict[str, Any] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="stepwatch-folder", daemon=True)
        self._thread.start()

    def write(self, row: Row) -> None:
        if row.step == self._resumed_step:
            row = row._replace(metrics=self._beside_earlier_scores(row))
        is_same_step = self._last_line.get("step") == row.step
        earlier = self._last_line if is_same_step else {"step": row.step, "time": row.time}
        self._last_line = {**earlier, **row.metrics}
        self._metrics.append(self._last_line)

    def write_incident(self, incident: Incident) -> None:
        # At once: an incident is often the last thing a process does.
        self._incidents.append(strict_json.plain(incident._asdict()))
        self._incidents.flush()

    def flush(self) -> None:
        self._metrics.flush()
        self._incidents.flush()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._metrics.close()
        self._incidents.close()

    def _beside_earlier_scores(self, row: Row) -> dict[str, float]:
        """A later start may evaluate other weights, such as the best ones, at its first step."""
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
