"""The text that the demo learns."""

from pathlib import Path
from typing import NamedTuple

from stepwatch.utils.errors import ConfigError

CONTEXT = 64
# Far more than the demo can get through.
_MAX_BYTES = 64 << 20
_MIN_BYTES = 4 * (CONTEXT + 1)


class Corpus(NamedTuple):
    source: str
    training: bytes
    held_out: bytes


def read_corpus(path: Path | None) -> Corpus:
    if path is None:
        from pydoc_data.topics import topics

        source, data = "Python's documentation topics", "\n".join(topics.values()).encode()
    else:
        try:
            with path.open("rb") as file:
                source, data = str(path), file.read(_MAX_BYTES)
        except OSError as error:
            raise ConfigError(f"{path}: cannot read the text: {error.strerror}") from None
    if len(data) < _MIN_BYTES:
        raise ConfigError(f"{source} has {len(data)} bytes; the demo needs at least {_MIN_BYTES}")
    held_out = max(len(data) // 20, CONTEXT + 1)
    return Corpus(source, data[:-held_out], data[-held_out:])
