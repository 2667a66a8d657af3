"""The process that watches one rank. It needs neither third-party packages nor the rank's GIL.

Sentinels coordinate through the run folder, because collectives may be what hangs. The first one
to time out creates a folder for the alarm. Each sentinel puts its report there, and the first one
writes the incident.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.cluster import slurm
from stepwatch.guards.hang import diagnosis, processes
from stepwatch.guards.hang.heartbeat import Beat, Heartbeat
from stepwatch.utils.files import atomic_write, exists_now

ASK_COLLECTIVES, ANNOUNCE = "collectives", "announce"
MARKS = ("busy", "moving")

_ANSWER_WAIT_S = 1.0
_REPORTS_WAIT_S = 10.0
_SINKS_WAIT_S = 1.0
_STUCK_WORKER_S, _LOADING = 2.0, ("data", "evaluation")
_INCIDENT_FILE, _REQUEUED_FILE = "incident.json", ".requeued"


class Settings(NamedTuple):
    """The sentinel's arguments, which it receives as JSON on its command line."""

    pid: int
    thread: int
    rank: int
    world_size: int
    aborts: bool
    job: str | None
    """The Slurm job to requeue after an abort."""
    folder: str
    """The same for all ranks of this launch. Each alarm's folder is this path plus `-<n>`."""
    incidents: str
    dump_signal: int
    kill_signal: int
    heartbeat_fd: int
    stacks_fd: int
    socket_fd: int


class Mark:
    """A small file that any sentinel rewrites, to tell the others that something still goes on."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._written: str | None = None
        self._seen: str | None = None

    def write(self, text: str) -> None:
        if text != self._written:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(text)
                self._written = self._seen = text

    def has_changed(self) -> bool:
        before = self._seen
        with contextlib.suppress(OSError):
            self._seen = self._path.read_text() if exists_now(self._path) else before
        return self._seen != before


class Sentinel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._heartbeat = Heartbeat(settings.heartbeat_fd)
        self._socket = socket.socket(fileno=settings.socket_fd)
        self._busy, self._moving = (Mark(f"{settings.folder}.{each}") for each in MARKS)
        self._alarms = self._questions = 0
        self._workers = processes.LoaderWorkers(settings.pid)

    def watch(self) -> None:
        seen, is_reported = self._heartbeat.read(), False
        silent_s = stalled_s = waited_s = 0.0
        while os.getppid() == self._settings.pid:
            time.sleep(poll_s := seen.poll_s)
            beat = self._heartbeat.read()
            if has_moved := beat.number != seen.number:
                seen, is_reported = beat, False
                silent_s = stalled_s = waited_s = 0.0
            else:
                silent_s += poll_s  # Not wall time, which also passes while we are suspended too.
                if beat.phase in _LOADING and silent_s - poll_s < _STUCK_WORKER_S <= silent_s:
                    self._workers.update()  # The rank may be killed before any alarm.
            if is_reported:
                continue
            # A suspended rank does not hang. If the others run on, they raise the alarm.
            if has_moved or not processes.is_suspended(self._settings.pid):
                stalled_s += 0 if has_moved else poll_s
                self._heartbeat.write_stall(beat, stalled_s)
                if self._waits_for_pause(beat, stalled_s):
                    waited_s = stalled_s
            is_overdue = stalled_s - waited_s > beat.limit_s
            if is_overdue or (silent_s > beat.step_limit_s / 2 and self._alarm_is_raised()):
                self._raise_alarm(beat, silent_s)
                is_reported = True
        self._workers.kill()

    def _waits_for_pause(self, beat: Beat, stalled_s: float) -> bool:
        """Return whether another rank is in a pause that this one may have to wait for.

        A rank in a pause of its own waits only for one that is moving, or two would wait for ever.
        """
        if self._settings.world_size == 1:
            return False
        if beat.is_pause:
            # Not on every poll: a thousand ranks may be in the same evaluation.
            text = f"{self._settings.rank} {int(4 * time.monotonic() / beat.step_limit_s)}"
            for mark in (self._busy, self._moving) if not stalled_s else (self._busy,):
                mark.write(text)
        watched = self._moving if beat.is_pause else self._busy
        return stalled_s > beat.step_limit_s / 4 and watched.has_changed()

    @property
    def _alarm(self) -> Path:
        return Path(f"{self._settings.folder}-{self._alarms + 1}")

    def _alarm_is_raised(self) -> bool:
        while not self._settings.aborts and exists_now(self._alarm / _INCIDENT_FILE):
            self._alarms += 1  # That alarm ended while this rank was making progress.
        return exists_now(self._alarm)

    def _raise_alarm(self, beat: Beat, stalled_s: float) -> None:
        settings = self._settings
        is_writer = not self._alarm_is_raised()
        folder, self._alarms = self._alarm, self._alarms + 1
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            is_writer = not isinstance(error, FileExistsError)
        self._workers.update()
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
            if settings.job:
                _requeue_once(settings.job, folder / _REQUEUED_FILE, is_writer=is_writer)
            self._signal(settings.kill_signal)
            self._workers.kill()

    def _signal(self, number: int) -> None:
        if os.getppid() == self._settings.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._settings.pid, number)

    def _report(self, beat: Beat, stalled_s: float) -> tuple[dict[str, Any], str]:
        counts = self._ask(ASK_COLLECTIVES) or {"collectives": -1}
        stacks = self._stacks()
        report = {
            "step": beat.step,
            "phase": beat.phase,
            "in_step": beat.in_step,
            **counts,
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
        incident = {
            "step": found["step"],
            "time": time.time(),
            "kind": "hang",
            "rank": found["rank"],
            "action": "abort" if settings.aborts else "warn",
            "message": f"{found['message']} {self._outcome()} Read each rank's stacks in "
            f"{folder}; if the run was only slow, give HangWatchdog a longer timeout.",
            "evidence": {**found["evidence"], "stacks": str(folder)},
        }
        line = json.dumps(incident)
        with contextlib.suppress(OSError):
            Path(settings.incidents).parent.mkdir(parents=True, exist_ok=True)
            with Path(settings.incidents).open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        _try_write(folder / _INCIDENT_FILE, line)
        return incident

    def _outcome(self) -> str:
        if not self._settings.aborts:
            return "The job is left running."
        if self._settings.job is None:
            return "The job is killed, so that its launcher can restart it."
        try:
            is_cancelled = slurm.fate(self._settings.job) == "cancelled"
        except slurm.SlurmError as error:
            return f"The job is killed. {error}, so submit it again."
        return (
            f"The job is killed, and {'was cancelled' if is_cancelled else 'will be queued again'}."
        )


def _requeue_once(job: str, done: Path, *, is_writer: bool) -> None:
    """No rank may die before that, since Slurm would then end the sentinels too."""
    if not is_writer:
        _wait_for(done, 2 * slurm.TIMEOUT_S)
        return
    try:
        slurm.requeue(job)
    except slurm.SlurmError as error:
        _print(f"{error}; submit the job again by hand")
    _try_write(done, "")


def _await_incident(folder: Path) -> dict[str, Any] | None:
    if not _wait_for(folder / _INCIDENT_FILE, 2 * _REPORTS_WAIT_S + slurm.TIMEOUT_S):
        return None
    return dict(json.loads((folder / _INCIDENT_FILE).read_text()))


def _wait_for(path: Path, seconds: float) -> bool:
    return _wait_until(lambda: exists_now(path), seconds)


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
