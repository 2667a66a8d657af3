"""Recognizes a log's format, and hands it to that format's reader."""

import re
from pathlib import Path

from stepwatch.replay import event_files
from stepwatch.replay.columns import Columns, matches
from stepwatch.replay.json_log import read_json
from stepwatch.replay.log import Log, Row, log_of, widened
from stepwatch.replay.table import NoHeaderError, read_table
from stepwatch.replay.text_log import read_text_log
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import read_lines
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.files import decode_text

_FORMS = "a run folder, TensorBoard's event files, or a JSON, CSV or text log"


def run_folder_of(path: Path) -> Path | None:
    folder = path.parent if path.name == layout.METRICS else path
    return folder if folder.is_dir() and layout.read_manifest(folder) is not None else None


def read_log(path: Path, chosen: Columns, pattern: str | None) -> Log:
    if folder := run_folder_of(path):
        rows = [Row(f"step {row['step']}", row) for row in read_lines(folder / layout.METRICS)]
        if not rows:
            raise ConfigError("this run has no steps yet")
        return log_of(rows)
    if path.is_dir():
        path = _log_in(path)
    if path.is_dir() or path.match(event_files.PATTERN):
        path.stat()
        return event_files.read_event_files(path)
    text = _decoded(path.read_bytes())
    if pattern is not None:
        return read_text_log(text, pattern)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return widened(read_json(text), chosen.loss)
    try:
        return widened(read_table(text, chosen), chosen.loss)
    except NoHeaderError:
        log = read_text_log(text, None)
        if matches("loss", log.names, chosen.loss):
            return log
        if path.suffix.lower() in (".csv", ".tsv"):
            raise
    if chosen.loss or not log.names:
        raise ConfigError(f"no line has a value named {chosen.loss or 'loss'!r}. Try --pattern.")
    raise ConfigError(
        f"no line has a loss, but there are: {', '.join(list(log.names)[:20])}. "
        "Name it with --loss, or describe the lines with --pattern."
    )


def _log_in(folder: Path) -> Path:
    for name in (layout.METRICS, "trainer_state.json", "metrics.csv"):
        if (folder / name).is_file():
            return folder / name
    if any(folder.rglob(event_files.PATTERN)):
        return folder
    raise ConfigError(f"this folder holds no run. Give {_FORMS}.")


def _decoded(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError("this is a workbook or an archive. Export the table as CSV.")
    text = decode_text(data)
    if "\0" in text[:1024]:
        raise ConfigError(f"this is not text. Give {_FORMS}.")
    if not text.strip():
        raise ConfigError("the file is empty")
    return text
