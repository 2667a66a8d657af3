"""A run's state and latest figures, found without reading all its rows."""

import itertools
import math
import os
import socket
import statistics
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from stepwatch.api.health import Outcome
from stepwatch.api.records import ENDING_ACTIONS, Incident
from stepwatch.api.update import is_nonfinite
from stepwatch.checkpoint.inspection import entries_in
from stepwatch.run_folder import layout
from stepwatch.run_folder.growing import GrowingFile
from stepwatch.run_folder.lock import is_locked
from stepwatch.run_folder.readers import checked_folder, read_lines
from stepwatch.sinks.formatting import moment
from stepwatch.utils.errors import RunFolderError, StepwatchError
from stepwatch.verdict.evaluations import Evaluations
from stepwatch.verdict.history import (
    Line,
    first_row_where,
    last_completed,
    last_row_between,
    number,
    parse_record,
    rows_backwards,
    time_of,
)
from stepwatch.verdict.incidents import Incidents, inferred

_TAIL, _LEVEL = 1000, 20
_MOST_NEW_BYTES, MOST_KILLS = 16 << 20, 50
_PAUSES = ("speed/step_s", "time/evaluation_s", "time/saving_s")
_GROUPS = ("train/", "grad/", "speed/", "time/", "guard/", "stepwatch/")
_STATE_AFTER = {"crash": "crashed", "oom": "crashed", "preemption": "preempted"}

_MIN_STALL_S = 600.0
KILL_ADVICE = "Check the job's log for an OOM kill, a time limit or a node failure."


class Glance:
    """A quick view of a run: its manifest, its incidents, and its first and latest rows."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.folder = checked_folder(run_dir)
        self._read_manifest()
        self.incidents = Incidents(self.folder, self.start.get("time", 0.0))
        self._rows = GrowingFile(self.folder / layout.METRICS)
        self._read_ends()
        self._find_state()

    def refresh(self) -> None:
        """Catch up with a run that goes on. Only what is new is read."""
        checked_folder(self.folder)
        self._read_manifest()
        self.incidents = self.incidents.updated(self.start.get("time", 0.0))
        if not self._extend_tail():
            self._read_ends()
        self._find_state()

    def _read_manifest(self) -> None:
        self.now = time.time()
        self.manifest = layout.read_manifest(self.folder) or {}
        self.starts: list[dict[str, Any]] = self.manifest.get("starts") or []
        if not isinstance(self.starts, list) or not all(map(_is_start, self.starts)):
            raise RunFolderError(f"{self.folder / layout.MANIFEST} is damaged: see its 'starts'")
        self.name = str(self.manifest.get("name") or self.folder.resolve().name)
        self.start = _latest_launch(self.starts)
        self.checks = _latest_checks(self.starts)
        """The state of each check and, if it was not made, the reason."""
        known = (each["objective"] for each in reversed(self.starts) if each.get("objective"))
        self.objective: list[Any] | None = next(known, None)
        """The objective and the reason for it, if it was named or recognized."""

    def _read_ends(self) -> None:
        self._rows.skip_to_end()
        latest = itertools.islice(rows_backwards(self._rows.path, self._rows.offset), _TAIL)
        self.tail = deque(map(_essentials, latest), _TAIL)
        """The latest rows, newest first."""
        self._head = list(map(_essentials, itertools.islice(read_lines(self._rows.path), _LEVEL)))
        self._evaluations = Evaluations(self._rows.path, self._rows.offset)
        self._kills: dict[float, Incident] = {}

    def _extend_tail(self) -> bool:
        """Add the new rows. Return false if reading both ends anew is needed, or quicker."""
        size = self._rows.size()
        is_far_behind = size - self._rows.offset > _MOST_NEW_BYTES
        if len(self._head) < _LEVEL or is_far_behind or self._rows.is_replaced():
            return False
        for row in filter(None, (parse_record(text) for _, text in self._rows.new_lines(size))):
            if not self.tail or row["step"] < self.tail[0]["step"]:
                return False
            if row["step"] == self.tail[0]["step"]:
                self.tail.popleft()
            self.tail.appendleft(_essentials(row))
            self._evaluations.add(row)
        return True

    def _find_state(self) -> None:
        # Just after a resume, the latest rows are still those of the launch before.
        begun = self.start.get("time", 0.0)
        row = last_completed(each for each in self.tail if time_of(each) >= begun)
        reached: int = row["step"] if row else self.start.get("step", 0)
        self.step: int = self.start.get("end_step", reached)
        self.last_time = max(self.latest("time") or 0.0, self.start.get("time", 0.0))
        self.silent_s = max(0.0, self.now - self.last_time)
        slowest_s = max((each for key in _PAUSES for each in self.recent(key)), default=0.0)
        self.state = (
            _state_of(self.folder, self.start, self.silent_s, slowest_s)
            if self.starts
            else "unknown"
        )
        if self.state == "dead" and (ending := self.incidents.ending):
            # A launcher killed rank 0 before rank 0 could record how the run ended.
            self.state = _STATE_AFTER.get(ending.kind, "dead")

    @property
    def is_live(self) -> bool:
        return self.state in ("running", "stalled")

    @property
    def is_supervised(self) -> bool:
        return not self.objective or self.objective[0] == "supervised"

    @property
    def first_step(self) -> int:
        return min((start["step"] for start in self.starts), default=0)

    def recent(self, key: str, count: int = _TAIL) -> list[float]:
        return list(itertools.islice(_values(self._rows_with(key), key), count))

    def latest(self, key: str) -> float | None:
        return next(iter(self.recent(key, 1)), None)

    def scores(self) -> dict[str, float]:
        """Return the latest value of each `eval/` metric that no rollback or resume has undone."""
        values = ((key, self.latest(key)) for key in self._evaluations.names())
        return {key: value for key, value in values if value is not None}

    def _rows_with(self, key: str) -> Iterable[Line]:
        if not key.startswith("eval/"):
            return self.tail
        rows = self._evaluations.newest_first(key, self.starts)
        return (row for row in rows if not self.incidents.has_undone_evaluation(row["step"]))

    def loss_levels(self) -> tuple[float, float] | None:
        """Return the highest early loss and the median recent loss, once there are enough rows."""
        first = [each for each in _values(self._head, "train/loss") if math.isfinite(each)]
        last = [each for each in self.recent("train/loss", _LEVEL) if math.isfinite(each)]
        has_enough = first and last and len(self.tail) >= 2 * _LEVEL
        return (max(first), statistics.median(last)) if has_enough else None

    def onset_of_nonfinite(self, key: str) -> Line:
        """Return the row since which a metric has not been finite. Its latest value is not."""

        def is_bad(row: Line) -> bool:
            return is_nonfinite(number(row.get(key)))

        rows = [row for row in self._rows_with(key) if key in row]
        bad = list(itertools.takewhile(is_bad, rows)) or rows[:1]
        is_older = len(bad) == _TAIL
        return (is_older and first_row_where(self._rows.path, is_bad)) or bad[-1]

    def killed_launches(self) -> list[tuple[Line, Line | None]]:
        """Return each launch that ended without a word, and the launch that followed it."""
        groups = self.incidents.groups
        endings = [e.time for g in groups if g.action in ENDING_ACTIONS for e in g.kept]
        killed: list[tuple[Line, Line | None]] = [
            (old, new)
            for old, new in itertools.pairwise(self.starts)
            if old.get("status") == "running"
            if not any(old["time"] <= each < new["time"] for each in endings)
        ]
        ending = self.incidents.ending
        if self.state == "dead" and not (ending and ending.action == "abort"):
            killed.append((self.start, None))
        return killed

    def kills(self) -> list[Incident]:
        """Return the latest kills as incidents, placed by the last row that each launch wrote."""
        return [self.kill_of(*each) for each in self.killed_launches()[-MOST_KILLS:]]

    def kill_of(self, start: Line, following: Line | None) -> Incident:
        """Return the incident for one of `killed_launches`."""
        if following and start["time"] in self._kills:
            return self._kills[start["time"]]
        ended = following["time"] if following else math.inf
        row = last_row_between(self._rows.path, start["time"], ended) or start
        step, at = int(row["step"]), time_of(row)
        message = (
            f"The job ({start.get('hostname')}, process {start.get('pid')}) ended without a word. "
            f"Its last record is of step {step:,}, at {moment(at)}. "
        )
        if following:
            message += f"The next launch began at step {following['step']:,}, at {moment(ended)}. "
        kill = inferred("kill", step, at, message + KILL_ADVICE)
        return self._kills.setdefault(start["time"], kill) if following else kill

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

    @property
    def settings(self) -> dict[str, Any]:
        return _as_dict(self.manifest.get("settings"))

    def callbacks(self) -> list[tuple[str, dict[str, Any]]]:
        """Return each callback's name and arguments."""
        entries = _as_dict(self.manifest.get("config")).get("callbacks")
        return [
            (name, _as_dict(arguments))
            for entry in (entries if isinstance(entries, list) else ())
            for name, arguments in _as_dict(entry).items()
        ]

    def callback_arguments(self, name: str) -> list[dict[str, Any]]:
        return [arguments for each, arguments in self.callbacks() if each == name]


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_start(start: Any) -> bool:
    return (
        isinstance(start, dict)
        and all(isinstance(start.get(key), int | float) for key in ("time", "step"))
        and isinstance(start.get("end_step", 0), int)
    )


def _essentials(row: Line) -> Line:
    return {k: v for k, v in row.items() if k in ("step", "time") or k.startswith(_GROUPS)}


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


def names_of(runs: Sequence[Glance]) -> list[str]:
    """Return a unique label for each run: its name, or else what tells its folder from the rest."""
    names = [run.name for run in runs]
    if len(set(names)) == len(names):
        return names
    folders = [run.folder.resolve() for run in runs]
    shared = os.path.commonpath([each.parent for each in folders])
    return [each.relative_to(shared).as_posix() for each in folders]
