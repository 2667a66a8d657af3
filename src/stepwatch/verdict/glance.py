"""A run's state and latest figures, found without reading all its rows."""

import itertools
import math
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from stepwatch.api.health import Outcome
from stepwatch.api.metrics import EVAL_LOSS, eval_loss_key
from stepwatch.checkpoint.inspection import entries_in
from stepwatch.run_folder import layout
from stepwatch.run_folder.lock import is_locked
from stepwatch.run_folder.readers import checked_folder, read_lines
from stepwatch.sinks.formatting import amount, duration
from stepwatch.utils.errors import RunFolderError, StepwatchError
from stepwatch.verdict.history import Line, number, rows_backwards
from stepwatch.verdict.incidents import Incidents

_TAIL, _LEVEL = 1000, 20
_PAUSES = ("speed/step_s", "time/evaluation_s", "time/saving_s")
_GROUPS = ("train/", "eval/", "grad/", "speed/", "time/", "guard/", "stepwatch/")
_STATE_AFTER = {"crash": "crashed", "oom": "crashed", "preemption": "preempted"}

_MIN_STALL_S = 600.0

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "train/loss": ("Loss", "{:.4g}".format),
    EVAL_LOSS: ("Evaluation loss", "{:.4g}".format),
    "speed/tokens_per_s": ("Tokens/s", amount),
    "speed/samples_per_s": ("Samples/s", amount),
    "speed/mfu": ("MFU", "{:.1%}".format),
    "time/eta_s": ("Time left", duration),
}


class Glance:
    """A quick view of a run: its manifest, its incidents, and its first and latest rows."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.folder = folder = checked_folder(run_dir)
        self.now = time.time()
        self.manifest = layout.read_manifest(folder) or {}
        self.starts: list[dict[str, Any]] = self.manifest.get("starts") or []
        if not isinstance(self.starts, list) or not all(map(_is_start, self.starts)):
            raise RunFolderError(f"{folder / layout.MANIFEST} is damaged: see its 'starts'")
        self.name = str(self.manifest.get("name") or folder.resolve().name)
        self.start = _latest_launch(self.starts)
        self.incidents = Incidents(folder, self.start.get("time", 0.0))
        path = folder / layout.METRICS
        current_rows = (row for row, is_current in rows_backwards(path) if is_current)
        self.tail = [_essentials(row) for row in itertools.islice(current_rows, _TAIL)]
        """The latest rows, newest first."""
        for row in self.tail:
            if EVAL_LOSS in row and self.incidents.has_undone_evaluation(row["step"]):
                del row[EVAL_LOSS]
        self.checks = _latest_checks(self.starts)
        """The state of each check and, if it was not made, the reason."""
        known = (each["objective"] for each in reversed(self.starts) if each.get("objective"))
        self.objective: list[Any] | None = next(known, None)
        """The objective and the reason for it, if it was named or recognized."""
        self._head = [_essentials(row) for row in itertools.islice(read_lines(path), _LEVEL)]
        self.step: int = self.tail[0]["step"] if self.tail else self.start.get("step", 0)
        latest = max(self.latest("time") or 0.0, self.start.get("time", 0.0))
        self.silent_s = max(0.0, self.now - latest)
        slowest_s = max((each for key in _PAUSES for each in self.recent(key)), default=0.0)
        self.state = (
            _state_of(folder, self.start, self.silent_s, slowest_s) if self.starts else "unknown"
        )
        if self.state == "dead" and (ending := self.incidents.ending):
            # A launcher killed rank 0 before rank 0 could record how the run ended.
            self.state = _STATE_AFTER.get(ending.kind, "dead")

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "stalled")

    def recent(self, key: str, count: int = _TAIL) -> list[float]:
        return list(itertools.islice(_values(self.tail, key), count))

    def latest(self, key: str) -> float | None:
        return next(iter(self.recent(key, 1)), None)

    def loss_levels(self) -> tuple[float, float] | None:
        """Return the highest early loss and the median recent loss, once there are enough rows."""
        first = [each for each in _values(self._head, "train/loss") if math.isfinite(each)]
        last = [each for each in self.recent("train/loss", _LEVEL) if math.isfinite(each)]
        has_enough = first and last and len(self.tail) >= 2 * _LEVEL
        return (max(first), statistics.median(last)) if has_enough else None

    def checkpoint_step(self) -> int | None:
        """Return the step of the run folder's checkpoint that a resume would try, unverified."""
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
    return {**kept, EVAL_LOSS: row[key]} if (key := eval_loss_key(row)) else kept


def _latest_checks(starts: list[Line]) -> dict[str, Outcome]:
    """A launch that could not make a check leaves the earlier result standing."""
    checks: dict[str, Outcome] = {}
    for start in starts:
        recorded = start.get("checks")
        for name, entry in recorded.items() if isinstance(recorded, dict) else ():
            state = entry.get("state") if isinstance(entry, dict) else None
            is_known = name in checks and checks[name].state in ("passed", "open")
            if state in ("passed", "open", "ignored") or (state == "unchecked" and not is_known):
                checks[name] = Outcome(state, str(entry.get("reason", "")))
    return checks


def _values(rows: Iterable[Line], key: str) -> Iterable[float]:
    return (value for row in rows if (value := number(row.get(key))) is not None)


def _latest_launch(starts: list[Line]) -> Line:
    """Return the latest launch, ignoring evaluations after training, which would hide its end."""
    for before, start in reversed(list(itertools.pairwise(starts))):
        is_idle = start.get("status") == "finished" and start.get("end_step") == start["step"]
        if not (is_idle and start.get("launch_id") == before.get("launch_id")):
            return start
    return starts[0] if starts else {}


def _state_of(folder: Path, start: Mapping[str, Any], silent_s: float, slowest_s: float) -> str:
    """Return the launch's status if it has ended, or else `running`, `stalled` or `dead`.

    run.json alone is not enough, because a killed launch stays `running` there.
    """
    if start.get("status") != "running":
        return str(start.get("status"))
    is_overdue = silent_s > max(_MIN_STALL_S, 10 * slowest_s)
    if is_locked(folder) or _has_process(start):
        return "stalled" if is_overdue else "running"
    # Another machine's lock may not show here, so go by the time since its last step.
    return "dead" if is_on_this_machine(start) or is_overdue else "running"


def is_on_this_machine(start: Mapping[str, Any]) -> bool:
    return start.get("hostname") == socket.gethostname()


def _has_process(start: Mapping[str, Any]) -> bool:
    """The fallback for file systems without locks. A newer process has only reused the PID."""
    try:
        process = psutil.Process(start["pid"])
        is_the_same = process.create_time() <= start["time"] + 1
        return is_on_this_machine(start) and is_the_same and process.status() != "zombie"
    except (psutil.Error, KeyError, TypeError, ValueError):
        return False


def latest_values(run: Glance) -> dict[str, float]:
    values = {key: value for key in _FIGURES if (value := run.latest(key)) is not None}
    if run.state != "running":
        values.pop("time/eta_s", None)
    return values


def labelled_figures(values: dict[str, float]) -> dict[str, str]:
    return {
        label: show(values[key]) if math.isfinite(values[key]) else str(values[key])
        for key, (label, show) in _FIGURES.items()
        if key in values and not (label == "Samples/s" and "speed/tokens_per_s" in values)
    }
