"""Reads a run's incidents. It counts them all, but keeps only a bounded number in memory."""

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepwatch.api.records import ENDING_ACTIONS, Incident
from stepwatch.run_folder.growing import GrowingFile
from stepwatch.run_folder.readers import incident_files
from stepwatch.verdict.history import parse_record, time_of, warn_of_damage

MOST_SHOWN = 250
_KEPT_OF_EACH, _MOST_GROUPS = 50, 50
_MOST_MESSAGE, _MOST_COUNTED = 2000, 1000

FINDING = "Finding: "
"""What the cause of a finding starts with. The name of its check follows."""
DIAGNOSED = ("spike", "nonfinite", "rollback")
"""The kinds of incident whose evidence has a `cause`."""
_RULES = ("divergence", "shift", "corruption", "majority")
_LOST_RANK = re.compile(
    r"gloo.*Connection (reset|closed) by peer|NCCL error.*remote process exited", re.DOTALL
)
"""What a collective raises on the ranks that are left."""
_TITLES = {
    "nonfinite": "Loss or gradients not finite",
    "spike": "Spike in the loss or gradient norm",
    "divergence": "The run diverged",
    "shift": "A rollback did not help",
    "rollback": "Rollback",
    "corruption": "A device gave a corrupt result",
    "majority": "The ranks' weights were made equal again",
    "hang": "A rank hung",
    "straggler": "A slow rank",
    "starvation": "Starved of data",
    "data": "The ranks have uneven data",
    "preemption": "Preempted",
    "restarts": "Restarted without progress",
    "checkpoint": "Checkpoint trouble",
    "resume": "The resume was not exact",
    "settings": "Resumed with other settings",
    "folder": "The run folder was deleted",
    "oom": "Out of memory",
    "xid": "GPU error (Xid)",
    "crash": "Crash",
    "lost_rank": "Another rank was lost",
    "kill": "Killed",
    "stall": "Stalled",
    "interruption": "Interrupted",
    "ruin": "The loss is not finite",
    "rise": "The loss has risen",
    "idle": "No update was seen",
    "check": "A check has found a fault",
    "callback": "A callback did not work",
}


@dataclass
class Group:
    """The incidents that have the same cause and the same action."""

    cause: str
    action: str
    count: int = 0
    steps_affected: int = 0
    first: list[Incident] = field(default_factory=list)
    last: deque[Incident] = field(default_factory=lambda: deque(maxlen=_KEPT_OF_EACH))
    origin: Incident | None = None
    """The earliest incident that ended the latest launch. Other ranks fail as a result of it."""
    _counted: dict[int, None] = field(default_factory=dict)
    """The latest steps, so that one that a resume has redone counts once."""

    def add(self, incident: Incident) -> None:
        listed, repeats = incident.evidence.get("steps"), incident.evidence.get("repeats")
        self.count += 1
        self.steps_affected += len(listed) if isinstance(listed, list) else 1
        self.steps_affected += repeats if type(repeats) is int else 0
        steps = dict.fromkeys(steps_of(incident))
        self.steps_affected -= sum(step in self._counted for step in steps)
        self._counted |= steps
        while len(self._counted) > _MOST_COUNTED:
            del self._counted[next(iter(self._counted))]
        (self.first if len(self.first) < _KEPT_OF_EACH else self.last).append(incident)

    @property
    def kept(self) -> list[Incident]:
        kept = [*self.first, *self.last]
        return [self.origin, *(e for e in kept if e is not self.origin)] if self.origin else kept

    @property
    def latest(self) -> Incident:
        return max(self.kept, key=lambda each: each.time)

    @property
    def diagnosed(self) -> list[Incident]:
        """For each cause that a guard has found, the first incident of the latest step."""
        by_cause: dict[str, Incident] = {}
        for each in self.kept:
            cause = str(each.evidence.get("cause"))
            is_redone = cause in by_cause and by_cause[cause].step == each.step
            if isinstance(each.evidence.get("because"), str) and not is_redone:
                by_cause[cause] = each
        return [each for cause, each in by_cause.items() if cause != "unknown"]


class Incidents:
    def __init__(self, folder: Path, latest_start: float) -> None:
        self._folder, self._latest_start = folder, latest_start
        self._files: dict[Path, GrowingFile] = {}
        self._groups: dict[tuple[str, str], Group] = {}
        self.undone: list[tuple[int, int, float]] = []
        """For each rollback, the restored step, the step of the rollback, and its time."""
        self._read_new()

    def updated(self, latest_start: float) -> "Incidents":
        """Read what is new. A new launch changes what ended the latest, so it starts afresh."""
        is_replaced = any(each.is_replaced() for each in self._files.values())
        if is_replaced or latest_start != self._latest_start:
            return Incidents(self._folder, latest_start)
        self._read_new()
        return self

    def _read_new(self) -> None:
        for path in incident_files(self._folder):
            file, damaged = self._files.setdefault(path, GrowingFile(path)), 0
            for _, text in file.new_lines(file.size()):
                if line := parse_record(text):
                    self._add(as_incident(line))
                else:
                    damaged += bool(text.strip())
            warn_of_damage(path, damaged)
        self.groups = sorted(self._groups.values(), key=lambda group: group.kept[0].time)
        self.count = sum(group.count for group in self.groups)
        origins = (group.origin for group in self.groups if group.origin)
        self.ending = min(origins, key=lambda each: each.time, default=None)
        """The incident that ended the latest launch, if any."""

    def has_undone_evaluation(self, step: int) -> bool:
        """An evaluation in the step of a rollback comes after it, and so sees restored weights."""
        return any(restored < step < at for restored, at, _ in self.undone)

    def shown(self, most: int = MOST_SHOWN) -> list[Incident]:
        """Return the incidents to show, oldest first. Common kinds do not crowd out rare ones."""
        kept = []
        room = most
        for index, group in enumerate(sorted(self.groups, key=lambda group: group.count)):
            share, own = room // (len(self.groups) - index), group.kept
            latest = own[len(own) - (share - share // 2) :]
            chosen = own if len(own) <= share else own[: share // 2] + latest
            kept += chosen
            room -= len(chosen)
        return sorted(kept, key=lambda each: (each.time, each.step))

    def _add(self, incident: Incident) -> None:
        key = cause_of(incident), incident.action
        if key not in self._groups and len(self._groups) >= _MOST_GROUPS:
            key = "other", "none"
        group, evidence = self._groups.setdefault(key, Group(*key)), incident.evidence
        restored = evidence.get("restored_step")
        group.add(incident)
        is_ending = incident.action in ENDING_ACTIONS and incident.time >= self._latest_start
        if is_ending and (group.origin is None or incident.time < group.origin.time):
            group.origin = incident
        if incident.kind == "rollback" and type(restored) is int:
            self.undone.append((restored, incident.step, incident.time))
        elif type(returned := evidence.get("returned_to_step")) is int and self.undone:
            self.undone[-1] = returned, incident.step, incident.time  # Only the trial is lost.


def cause_of(incident: Incident) -> str:
    if incident.kind == "finding":
        return f"{FINDING}{str(incident.evidence.get('check'))[:100]}"
    if incident.kind == "crash" and _LOST_RANK.search(str(incident.evidence.get("error"))):
        return "lost_rank"
    if incident.kind == "straggler" and incident.evidence.get("slow_rank", 0) is None:
        return "starvation"
    if incident.kind == "resume" and incident.evidence.get("exact"):
        return "settings"
    rule = incident.evidence.get("rule")
    is_guards = incident.kind in DIAGNOSED
    return rule if is_guards and rule in _RULES else incident.kind


def steps_of(incident: Incident) -> list[int]:
    """Return the steps that an incident concerns. An episode is dated by its first."""
    listed = (incident.evidence.get(key) for key in ("steps", "repeated_steps"))
    steps = (step for each in listed if isinstance(each, list) for step in each)
    return [incident.step, *(step for step in steps if type(step) is int)]


def inferred(kind: str, step: int, time: float, message: str) -> Incident:
    """Return an incident that the run did not record, but that its other records show."""
    return Incident(step, time, kind, 0, "none", message, {})


def title_of(cause: str) -> str:
    return _TITLES.get(cause, cause)


def sentences(incident: Incident) -> list[str]:
    """Split a message into sentences. The first says what happened, and the last what to do."""
    return re.split(r"(?<=\.)\s+(?=[A-Z`])", incident.message.strip())


def as_incident(line: dict[str, Any]) -> Incident:
    evidence = line.get("evidence")
    return Incident(
        line["step"],
        time_of(line),
        str(line.get("kind"))[:100],
        line["rank"] if type(line.get("rank")) is int else 0,
        str(line.get("action", "none"))[:100],
        str(line.get("message", ""))[:_MOST_MESSAGE],
        evidence if isinstance(evidence, dict) else {},
    )
