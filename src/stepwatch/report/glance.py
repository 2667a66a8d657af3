"""What can be known of a run without reading all its rows."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Iterable
from typing import Any

from stepwatch.checkpoint.inspection import entries_in
from stepwatch.report.history import EVAL_LOSS, Line, eval_loss_key, number, rows_backwards
from stepwatch.report.incidents import Incidents
from stepwatch.report.liveness import state_of
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import checked_folder, read_lines
from stepwatch.utils.errors import RunFolderError, StepwatchError

_TAIL, _LEVEL = 1000, 20
_PAUSES = ("speed/step_s", "time/evaluation_s", "time/saving_s")
_GROUPS = ("train/", "eval/", "grad/", "speed/", "time/", "guard/", "stepwatch/")
_STATE_AFTER = {"crash": "crashed", "oom": "crashed", "preemption": "preempted"}


class Glance:
    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.folder = folder = checked_folder(run_dir)
        self.now = time.time()
        self.manifest = layout.read_manifest(folder) or {}
        self.starts: list[dict[str, Any]] = self.manifest.get("starts") or []
        if not isinstance(self.starts, list) or not all(map(_is_start, self.starts)):
            raise RunFolderError(f"{folder / layout.MANIFEST} is damaged: see its 'starts'")
        self.name = str(self.manifest.get("name") or folder.resolve().name)
        self.start = _last_that_counts(self.starts)
        self.incidents = Incidents(folder, self.start.get("time", 0.0))
        path = folder / layout.METRICS
        standing = (row for row, stands in rows_backwards(path) if stands)
        self.tail = [_essentials(row) for row in itertools.islice(standing, _TAIL)]
        """The latest rows, newest first."""
        self._head = [_essentials(row) for row in itertools.islice(read_lines(path), _LEVEL)]
        self.step: int = self.tail[0]["step"] if self.tail else self.start.get("step", 0)
        latest = max(self.latest("time") or 0.0, self.start.get("time", 0.0))
        self.silent_s = max(0.0, self.now - latest)
        slowest_s = max((each for key in _PAUSES for each in self.recent(key)), default=0.0)
        self.state = (
            state_of(folder, self.start, self.silent_s, slowest_s) if self.starts else "unknown"
        )
        if self.state == "dead" and (ending := self.incidents.ending):
            # A launcher killed rank 0 before that could record the end.
            self.state = _STATE_AFTER.get(ending.kind, "dead")

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "stalled")

    def recent(self, key: str, count: int = _TAIL) -> list[float]:
        return list(itertools.islice(_values(self.tail, key), count))

    def latest(self, key: str) -> float | None:
        return next(iter(self.recent(key, 1)), None)

    def loss_levels(self) -> tuple[float, float] | None:
        """The highest of the first losses and the median of the latest, once the two are apart."""
        first = [each for each in _values(self._head, "train/loss") if math.isfinite(each)]
        last = [each for each in self.recent("train/loss", _LEVEL) if math.isfinite(each)]
        is_apart = first and last and len(self.tail) >= 2 * _LEVEL
        return (max(first), statistics.median(last)) if is_apart else None

    def checkpoint_step(self) -> int | None:
        """Of the newest in the run's own folder that a resume would try. It is not verified."""
        try:
            for store, (name, manifest, _) in entries_in(self.folder):
                is_ours = manifest and manifest.run_id == self.manifest.get("run_id")
                is_fit = manifest and manifest.healthy and not manifest.weights_only
                if manifest and is_ours and is_fit and store.suspicion(name) is None:
                    return manifest.step
        except (OSError, StepwatchError):
            pass
        return None

    def callback_arguments(self, name: str) -> dict[str, Any] | None:
        entries = (self.manifest.get("config") or {}).get("callbacks", [])
        return next((each[name] for each in entries if name in each), None)


def _is_start(start: Any) -> bool:
    return isinstance(start, dict) and all(
        isinstance(start.get(key), int | float) for key in ("time", "step")
    )


def _essentials(row: Line) -> Line:
    kept = {k: v for k, v in row.items() if k in ("step", "time") or k.startswith(_GROUPS)}
    return {**kept, EVAL_LOSS: kept[key]} if (key := eval_loss_key(kept)) else kept


def _values(rows: Iterable[Line], key: str) -> Iterable[float]:
    return (value for row in rows if (value := number(row.get(key))) is not None)


def _last_that_counts(starts: list[Line]) -> Line:
    """An evaluation after the training is a start too, and must not hide how that ended."""
    for before, start in reversed(list(itertools.pairwise(starts))):
        is_idle = start.get("status") == "finished" and start.get("end_step") == start["step"]
        if not (is_idle and start.get("launch_id") == before.get("launch_id")):
            return start
    return starts[0] if starts else {}
