"""Reads TensorBoard's event files."""

import re
from collections.abc import Iterator
from pathlib import Path

from stepwatch.replay.log import Log, Row, log_of
from stepwatch.utils.imports import require_extra

PATTERN = "*tfevents*"
_SPLIT = re.compile(r"(?:.*_)?(train|training|val|valid|validation|eval|test)", re.IGNORECASE)


def read_event_files(path: Path) -> Log:
    """Each folder is a run, as in TensorBoard. Its files are the launches, in order of time."""
    require_extra("tensorboard", "tensorboard")
    files = sorted(each for each in path.rglob(PATTERN) if each.is_file()) or [path]
    return log_of(row for file in files for row in _rows(file, path))


def _rows(file: Path, root: Path) -> Iterator[Row]:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    run = {"run": file.parent.relative_to(root).as_posix()} if root.is_dir() else {}
    # Keras and `add_scalars` give each split of one run a folder.
    if run and (split := _SPLIT.fullmatch(file.parent.name)):
        run = {"run": Path(run["run"]).parent.as_posix(), "split": split[1].lower()}
    for event in EventFileLoader(str(file)).Load():
        values = {
            each.tag: float(make_ndarray(each.tensor).item())
            for each in event.summary.value
            if each.HasField("tensor") and not each.tensor.string_val
            if all(dim.size == 1 for dim in each.tensor.tensor_shape.dim)
        }
        if values:
            yield Row(f"{file.name}, step {event.step}", {**values, **run, "step": event.step})
