"""The process that watches one rank. It needs neither third-party packages nor the rank's GIL.

Sentinels coordinate through the run folder, because collectives may be what hangs. The first one
to time out creates a folder for the alarm. Each sentinel puts its report there, and the first one
writes the incident.
"""

import contextlib
import json
import mmap
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.guards.hang import diagnosis
from stepwatch.utils.files import atomic_write

_LAYOUT = struct.Struct("<qqq16sdd?")

ASK_COLLECTIVES, ANNOUNCE = "collectives", "announce"

_ANSWER_WAIT_S = 1.0
_REPORTS_WAIT_S = 10.0
_SINKS_WAIT_S = 1.0
_INCIDENT_FILE = "incident.json"


class Beat(NamedTuple):
    """A rank's progress, which it writes at the start of each phase."""

    number: int
    step: int
    in_step: int
    """The beats so far in this step. Of two ranks in one step, the one with fewer is behind."""
    phase: str
    limit_s: float
    """The timeout for the next beat."""
    step_limit_s: float
    is_pause: bool
    """Whether `limit_s` is a special timeout, as for a save. Other ranks may have to wait too."""


class Heartbeat:
    """The shared memory through which a rank passes its latest `Beat` to its sentinel."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _LAYOUT.size)
        self._memory = mmap.mmap(descriptor, _LAYOUT.size)

    def write(self, beat: Beat) -> None:
        self._memory[:] = _LAYOUT.pack(*beat[:3], beat.phase.encode(), *beat[4:])

    def read(self) -> Beat:
        values = list(_LAYOUT.unpack(self._memory[:]))
        values[3] = values[3].rstrip(b"\0").decode()
        return Beat(*values)

    def close(self) -> None:
        self._memory.close()


class Settings(NamedTuple):
    """The sentinel's arguments, which it receives as JSON on its command line."""

    pid: int
    thread: int
    rank: int
    world_size: int
    aborts: bool
    folder: str
    """The same for all ranks of this launch. Each alarm's folder is this path plus `-<n>`."""
    incidents: str
    dump_signal: int
    heartbeat_fd: int
    stacks_fd: int
    socket_fd: int


class Sentinel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._heartbeat = Heartbeat(settings.heartbeat_fd)
        self._socket = socket.socket(fileno=settings.socket_fd)
        self._busy = Path(f"{settings.folder}.busy")
        self._busy_mark: str | None = None
        self._alarms = self._questions = 0

    def watch(self) -> None:
        seen, stalled_s, waited_s, is_reported = self._heartbeat.read(), 0.0, 0.0, False
        while os.getppid() == self._settings.pid:
            poll_s = min(max(seen.step_limit_s / 20, 0.02), 1.0)
            time.sleep(poll_s)
            beat = self._heartbeat.read()
            if beat.number != seen.number:
                seen, stalled_s, waited_s, is_reported = beat, 0.0, 0.0, False
            else:
                stalled_s += poll_s  # Not wall time, which also passes while a job is suspended.
            if is_reported:
                continue
            if self._waits_for_pause(beat, stalled_s):
                waited_s = stalled_s
            is_overdue = stalled_s - waited_s > beat.limit_s
            if is_overdue or (stalled_s > beat.step_limit_s / 2 and self._alarm_is_raised()):
                self._raise_alarm(beat, stalled_s)
                is_reported = True

    def _waits_for_pause(self, beat: Beat, stalled_s: float) -> bool:
        """Return whether another rank is in a pause, which it signals by rewriting a file."""
        if self._settings.world_size == 1:
            return False
        with contextlib.suppress(OSError):
            if beat.is_pause:
                # Not on every poll: a thousand ranks may be in the same evaluation.
                mark = f"{self._settings.rank} {int(4 * time.monotonic() / beat.step_limit_s)}"
                if mark != self._busy_mark:
                    self._busy.parent.mkdir(parents=True, exist_ok=True)
                    self._busy.write_text(mark)
                    self._busy_mark = mark
            elif stalled_s > beat.step_limit_s / 4:
                before, self._busy_mark = self._busy_mark, self._busy.read_text()
                return before != self._busy_mark
        return False

    @property
    def _alarm(self) -> Path:
        return Path(f"{self._settings.folder}-{self._alarms + 1}")

    def _alarm_is_raised(self) -> bool:
        while not self._settings.aborts and (self._alarm / _INCIDENT_FILE).exists():
            self._alarms += 1  # That alarm ended while this rank was making progress.
        return self._alarm.exists()

    def _raise_alarm(self, beat: Beat, stalled_s: float) -> None:
        settings = self._settings
        is_writer = not self._alarm_is_raised()
        folder, self._alarms = self._alarm, self._alarms + 1
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            is_writer = not isinstance(error, FileExistsError)
        report, stacks = self._report(beat, stalled_s)
        place = f"rank {settings.rank}, step {beat.step}, phase {beat.phase}"
        if not _try_write(folder / f"rank{settings.rank}.txt", f"{place}\n\n{stacks}"):
            _print(f"{place}\n{stacks}")
        _try_write(folder / f"rank{settings.rank}.json", json.dumps(report))
        incident = self._write_incident(folder, report) if is_writer else _await_incident(folder)
        if settings.aborts and settings.rank:
            self._signal(signal.SIGSTOP)  # Or this rank would report rank 0's death as a crash.
        is_announced = bool(incident) and settings.rank == 0 and self._ask(ANNOUNCE, incident)
        if is_announced:
            time.sleep(_SINKS_WAIT_S)
        if incident and is_writer and not is_announced:
            _print(incident["message"])
        if settings.aborts:
            if settings.rank:
                # Wait for rank 0's sinks: the launcher kills all ranks as soon as one dies.
                time.sleep(1.5 * _SINKS_WAIT_S + _ANSWER_WAIT_S)
            _print(f"killing {place}, because the run hangs. The stacks are in {folder}")
            self._signal(signal.SIGKILL)  # Other signals can be caught, or dump core.

    def _signal(self, number: int) -> None:
        if os.getppid() == self._settings.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._settings.pid, number)

    def _report(self, beat: Beat, stalled_s: float) -> tuple[dict[str, Any], str]:
        collectives = self._ask(ASK_COLLECTIVES)
        stacks = self._stacks()
        report = {
            "step": beat.step,
            "phase": beat.phase,
            "in_step": beat.in_step,
            "collectives": -1 if collectives is None else collectives,
            "frame": diagnosis.innermost_frame(stacks, self._settings.thread),
            "stalled_s": round(stalled_s, 1),
            "limit_s": beat.limit_s,
            "hostname": socket.gethostname(),
        }
        return report, stacks

    def _stacks(self) -> str:
        """Return the rank's stacks. `faulthandler` writes them on a signal, without the GIL."""
        descriptor = self._settings.stacks_fd
        start = end = os.fstat(descriptor).st_size
        self._signal(self._settings.dump_signal)
        for _ in range(20):
            time.sleep(0.1)
            before, end = end, os.fstat(descriptor).st_size
            if start < before == end:
                break
        text = os.pread(descriptor, end - start, start).decode(errors="replace")
        return text or "No stacks: the process is stopped, or stuck in the kernel.\n"

    def _ask(self, question: str, content: Any = None) -> Any:
        """Send a request to the rank's helper thread. Return `None` if it does not answer."""
        self._questions += 1
        self._socket.settimeout(_ANSWER_WAIT_S)
        with contextlib.suppress(OSError, ValueError), self._socket.makefile() as answers:
            self._socket.sendall(json.dumps([self._questions, question, content]).encode() + b"\n")
            for number, answer in map(json.loads, answers):
                if number == self._questions:
                    return answer
        return None

    def _write_incident(self, folder: Path, own: dict[str, Any]) -> dict[str, Any]:
        settings, reports = self._settings, {self._settings.rank: own}

        def all_have_reported() -> bool:
            for path in folder.glob("rank*.json"):
                if (rank := int(path.stem.removeprefix("rank"))) not in reports:
                    reports[rank] = json.loads(path.read_text())
            return len(reports) == settings.world_size

        _wait_until(all_have_reported, _REPORTS_WAIT_S)
        found = diagnosis.diagnose(reports, settings.world_size, settings.rank)
        outcome = (
            "The job is killed, so that its launcher can restart it."
            if settings.aborts
            else "The job is left running."
        )
        incident = {
            "step": found["step"],
            "time": time.time(),
            "kind": "hang",
            "rank": found["rank"],
            "action": "abort" if settings.aborts else "warn",
            "message": f"{found['message']} {outcome} Read each rank's stacks in {folder}; "
            "if the run was only slow, give HangWatchdog a longer timeout.",
            "evidence": {**found["evidence"], "stacks": str(folder)},
        }
        line = json.dumps(incident)
        with contextlib.suppress(OSError):
            Path(settings.incidents).parent.mkdir(parents=True, exist_ok=True)
            with Path(settings.incidents).open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        _try_write(folder / _INCIDENT_FILE, line)
        return incident


def _await_incident(folder: Path) -> dict[str, Any] | None:
    if not _wait_until((folder / _INCIDENT_FILE).exists, 2 * _REPORTS_WAIT_S):
        return None
    return dict(json.loads((folder / _INCIDENT_FILE).read_text()))


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _try_write(path: Path, text: str) -> bool:
    try:
        with atomic_write(path) as staged:
            staged.write_text(text)
    except OSError:
        return False
    return True


def _print(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"stepwatch: {message}", file=sys.stderr, flush=True)


def main() -> None:
    # A scheduler signals every process of a job, and the rank may hang while it saves.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    Sentinel(Settings(*json.loads(sys.argv[1]))).watch()
