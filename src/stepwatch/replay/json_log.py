"""Reads JSON Lines, a JSON list of records, and Hugging Face's trainer_state.json."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from stepwatch.replay.log import Log, Row, log_of
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.messages import counted, warn


def read_json(text: str) -> Log:
    try:
        content = json.loads(text)
    except ValueError as error:
        rows = _read_lines(text)
        if not rows:
            raise ConfigError(f"this is not valid JSON: {error}") from None
        return log_of(rows)
    if isinstance(content, dict):
        if "log_history" not in content and "loss" not in "".join(content).lower():
            raise ConfigError("this JSON has no 'log_history' and no loss")
        content = content.get("log_history", [content])
    if not isinstance(content, list):
        raise ConfigError("this JSON is no list of records")
    rows = []
    for index, record in enumerate(content, start=1):
        if not isinstance(record, dict):
            raise ConfigError(f"entry {index} is not an object")
        if "train_runtime" not in record:  # Hugging Face's summary of the whole run.
            rows.append(Row(f"entry {index}", dict(_flat(record))))
    return log_of(rows)


def _read_lines(text: str) -> list[Row]:
    """Skip lines that are no records, such as one that a kill has cut off."""
    rows, damaged = [], []
    for number, line in enumerate(text.splitlines(), start=1):
        try:
            record = json.loads(line) if line.startswith("{") else None
        except ValueError:
            damaged.append(number)
            continue
        if record:
            rows.append(Row(f"line {number}", dict(_flat(record))))
    if rows and damaged:
        warn(f"skipped {counted(len(damaged), 'damaged line')}, the first at line {damaged[0]}")
    return rows


def _flat(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, prefix if key in ("metrics", "data") else f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
