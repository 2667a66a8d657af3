"""Reads a run folder, whether its run has finished, is running or was killed."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from stepwatch.run_folder import layout
from stepwatch.run_folder.strict_json import restore_floats
from stepwatch.utils.errors import RunFolderError
from stepwatch.utils.messages import warn

_BLOCK = 1 << 16


def read_metrics(run_dir: str | os.PathLike[str], *, rank: int = 0) -> list[dict[str, Any]]:
    """Read a run's metrics. This also works while the run is training, or after it was killed.

    Args:
        run_dir: The run folder.
        rank: The rank whose file to read. Rank 0 has all shared metrics. Any other rank has only
            the metrics that it logged with `reduce="local"`.

    Returns:
        One dict for each step, in step order, with `step`, `time` and the metrics by key. If the
        file has several lines for a step, the last one wins.

    Raises:
        `RunFolderError` if `run_dir` is not a run folder, or has a newer format.
    """
    path = layout.rank_folder(checked_folder(run_dir), rank) / layout.METRICS
    rows = {row["step"]: row for row in read_lines(path)}
    return [restore_floats(rows[step]) for step in sorted(rows)]


def read_incidents(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the incidents of all ranks of a run.

    Args:
        run_dir: The run folder.

    Returns:
        One dict for each incident, in step order, with `step`, `time`, `kind`, `rank`, `action`,
        `message` and `evidence`.

    Raises:
        `RunFolderError` if `run_dir` is not a run folder, or has a newer format.
    """
    incidents = [
        {**incident, "evidence": restore_floats(incident.get("evidence", {}))}
        for path in incident_files(checked_folder(run_dir))
        for incident in read_lines(path)
    ]
    return sorted(incidents, key=lambda incident: (incident["step"], incident.get("time", 0)))


def parse_line(text: bytes) -> dict[str, Any] | None:
    """Return a row or an incident, or `None` if the line is damaged."""
    try:
        record = from_json(text)  # On a long row, `json` takes six times as long.
    except ValueError:
        try:
            record = json.loads(text)  # The writer uses it for names that are not valid Unicode.
        except (ValueError, RecursionError):
            return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def read_lines(path: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """Yield a file's records. Skip an incomplete last line, and warn of any other damaged line."""
    if not path.exists():
        return
    damaged = []
    with path.open("rb") as lines:
        lines.seek(start)
        for number, line in enumerate(lines, start=1):
            if record := parse_line(line):
                yield record
            elif line.endswith(b"\n") and line.strip():
                damaged.append(number)
    if damaged:
        warn(f"{path}: skipped {len(damaged)} damaged line(s), the first at line {damaged[0]}")


def lines_backwards(path: Path, end: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Yield the complete lines before `end`, last first, each with its offset."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END) if end is None else end
        rest, is_whole = b"", False
        while end:
            start = file.seek(max(0, end - _BLOCK))
            block = file.read(end - start) + rest
            rest, *lines = block.split(b"\n")
            offset = start + len(block) + 1
            for line in reversed(lines):
                offset -= len(line) + 1
                if is_whole:  # Text after the last newline is partial.
                    yield offset, line
                is_whole = True
            end = start
        if is_whole:
            yield 0, rest


def latest_value(folder: Path, step: int, key: str) -> float | None:
    """Return a metric of a recent step, without reading the rows before that step."""
    for _, line in lines_backwards(folder / layout.METRICS):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            row = json.loads(line)
            if row["step"] <= step:
                return float(row[key]) if row["step"] == step and key in row else None
    return None


def incident_files(folder: Path) -> list[Path]:
    return [folder / layout.INCIDENTS, *sorted(folder.glob(f"{layout.RANKS}/*/{layout.INCIDENTS}"))]


def checked_folder(run_dir: str | os.PathLike[str]) -> Path:
    folder = Path(run_dir).expanduser()
    if not folder.is_dir():
        raise RunFolderError(f"{folder} is not a folder")
    has_lines = (folder / layout.METRICS).exists() or (folder / layout.INCIDENTS).exists()
    if layout.read_manifest(folder) is None and not has_lines:
        inner = next(folder.glob(f"*/{layout.MANIFEST}"), None)
        hint = f". It holds runs, such as {inner.parent}" if inner else ""
        raise RunFolderError(f"{folder} is not a run folder: it has no {layout.MANIFEST}{hint}")
    return folder
