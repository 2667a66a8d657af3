"""Reads a run folder, whether its run is finished, live or was killed."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwatch.run_folder import layout
from stepwatch.run_folder.strict_json import restore_floats
from stepwatch.utils.errors import RunFolderError
from stepwatch.utils.messages import warn


def read_metrics(run_dir: str | os.PathLike[str], *, rank: int = 0) -> list[dict[str, Any]]:
    """One dict for each step, in step order. Of two rows for a step, the later stands.

    A rank other than 0 has only its local metrics.
    """
    path = layout.rank_folder(checked_folder(run_dir), rank) / layout.METRICS
    rows = {row["step"]: row for row in read_lines(path)}
    return [restore_floats(rows[step]) for step in sorted(rows)]


def read_incidents(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The incidents of all ranks, in step order."""
    incidents = [
        {**incident, "evidence": restore_floats(incident.get("evidence", {}))}
        for path in incident_files(checked_folder(run_dir))
        for incident in read_lines(path)
    ]
    return sorted(incidents, key=lambda incident: (incident["step"], incident.get("time", 0)))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of one file. A torn last line is passed over; other damage gets a warning."""
    if not path.exists():
        return
    damaged = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record
            elif line.endswith(b"\n") and line.strip():
                damaged.append(number)
    if damaged:
        warn(f"{path}: passed over {len(damaged)} damaged line(s), the first at line {damaged[0]}")


def incident_files(folder: Path) -> list[Path]:
    return [folder / layout.INCIDENTS, *sorted(folder.glob(f"{layout.RANKS}/*/{layout.INCIDENTS}"))]


def checked_folder(run_dir: str | os.PathLike[str]) -> Path:
    folder = Path(run_dir).expanduser()
    if not folder.is_dir():
        raise RunFolderError(f"{folder} is not a folder")
    has_lines = (folder / layout.METRICS).exists() or (folder / layout.INCIDENTS).exists()
    if layout.read_manifest(folder) is None and not has_lines:
        raise RunFolderError(f"{folder} is not a run folder: it has no {layout.MANIFEST}")
    return folder
