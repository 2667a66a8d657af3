"""Reads loss and gradient norm from the records of a past run."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.replay.alarms import Point, point_of
from stepwatch.replay.table import Columns, read_table
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import read_lines
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.files import decode_text

_TRAINER_STATE = "trainer_state.json"
_FORMS = "a run folder, a trainer_state.json, or a CSV file with step and loss columns"


class Curve(NamedTuple):
    points: list[Point]
    """In step order. If a step has two values, the later one wins."""
    columns: Columns
    """The names of the columns or keys that were read."""


def read_curve(path: Path, chosen: Columns) -> Curve:
    try:
        points, columns = _read(path, chosen)
        merged: dict[int, Point] = {}
        for point in points:
            pairs = zip(merged.get(point.step, point), point, strict=True)
            merged[point.step] = Point._make(old if new is None else new for old, new in pairs)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if all(point.loss is None for point in merged.values()):
        raise ConfigError(f"{path}: no step has a value for {columns.loss!r}")
    if all(point.grad_norm is None for point in merged.values()):
        columns = columns._replace(grad_norm=None)
    return Curve([merged[step] for step in sorted(merged)], columns)


def _read(path: Path, chosen: Columns) -> tuple[Iterable[Point], Columns]:
    if path.is_dir():
        path = _file_in(path)
    if path.suffix == ".jsonl":
        path.stat()
        layout.read_manifest(path.parent)  # Refuses a newer format.
        columns = chosen.or_else(Columns("step", "train/loss", "grad/norm"))
        return _from_records(read_lines(path), columns, chosen), columns
    text = _decoded(path.read_bytes())
    if not text.strip():
        raise ConfigError("the file is empty")
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        columns = chosen.or_else(Columns("step", "loss", "grad_norm"))
        return _from_records(_log_history(text), columns, chosen), columns
    return read_table(text, chosen)


def _file_in(folder: Path) -> Path:
    for name in (layout.METRICS, _TRAINER_STATE, "metrics.csv"):
        if (folder / name).is_file():
            return folder / name
    if layout.holds_run(folder):
        raise ConfigError("this run has no steps yet")
    raise ConfigError(f"this folder holds no run. Give {_FORMS}.")


def _decoded(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError("this is a workbook or an archive. Export the table as CSV.")
    text = decode_text(data)
    if "\0" in text[:1024]:
        raise ConfigError(f"this is not text. Give {_FORMS}.")
    return text


def _log_history(text: str) -> list[Any]:
    try:
        state = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"this is not valid JSON: {error}") from None
    history = state.get("log_history") if isinstance(state, dict) else state
    if not isinstance(history, list):
        raise ConfigError(f"this JSON has no 'log_history'. Give {_FORMS}.")
    return history


def _from_records(records: Iterable[Any], columns: Columns, chosen: Columns) -> Iterator[Point]:
    keys: set[str] = set()
    for index, record in enumerate(records, start=1):
        if not isinstance(record, Mapping):
            raise ConfigError(f"entry {index} is not an object")
        keys.update(record)
        step, loss, norm = (_number(record, key, index) for key in columns)
        if loss is None and norm is None:
            continue
        if step is None or not step.is_integer():
            raise ConfigError(f"entry {index} has no whole number for {columns.step!r}")
        yield point_of(int(step), loss, norm, functools.partial(_number, record, index=index))
    for key in filter(None, chosen):
        if key not in keys:
            raise ConfigError(unknown("key", key, keys))


def _number(record: Mapping[str, Any], key: str | None, index: int) -> float | None:
    value = record.get(key or "")
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError):
        raise ConfigError(f"entry {index}: {key!r} is not a number: {value!r}") from None
