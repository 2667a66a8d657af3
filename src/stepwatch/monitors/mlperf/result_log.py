"""Writes the `result_<index>.txt` of one run."""

import time
from pathlib import Path
from typing import Any

from stepwatch.run_folder import strict_json


class ResultLog:
    """Opens the file for each line, so that no file handle or logger needs closing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, key: str, value: Any = None, **metadata: Any) -> None:
        kind = "POINT_IN_TIME"
        if key.endswith(("_start", "_stop")):
            kind = "INTERVAL_START" if key.endswith("_start") else "INTERVAL_END"
        record = {
            "namespace": "",
            "time_ms": int(time.time() * 1000),
            "event_type": kind,
            "key": key,
            "value": value,
            # The seed checker rejects a line that does not say where it was logged.
            "metadata": {"file": __name__, "lineno": 0, **metadata},
        }
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f":::MLLOG {strict_json.dumps(record)}\n")
