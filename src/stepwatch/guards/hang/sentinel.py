"""The process that watches one rank. It imports no other package, and takes no GIL.

Sentinels meet in the run folder, since a collective is what hangs. The first whose limit passes
makes a folder for the alarm. All put their reports there, and it writes the incident.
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

from stepwatch.guards.hang import verdict
from stepwatch.guards.hang.heartbeat import Beat, Heartbeat
from stepwatch.utils.files import atomic_write

ASK_COLLECTIVES, ANNOUNCE = "collectives", "announce"

_ANSWER_WAIT_S = 1.0
_REPORTS_WAIT_S = 10.0
_SINKS_WAIT_S = 1.0
_VERDICT = "incident.json"


class Orders(NamedTuple):
    pid: int
    thread: int
    rank: int
    world_size: int
    aborts: bool
    folder: str
    """Shared by all ranks of this start. The alarms' folders are named after it."""
    incidents: str
    dump_signal: int
    heartbeat_fd: int
    stacks_fd: int
    line_fd: int


class Sentinel:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._heartbeat = Heartbeat(orders.heartbeat_fd)
        self._line = socket.socket(fileno=orders.line_fd)
        self._busy = Path(f"{orders.folder}.busy")
        self._busy_mark: str | None = None
        self._alarms = self._questions = 0

    def watch(self) -> None:
        seen, stalled_s, excused_s, is_told = self._heartbeat.read(), 0.0, 0.0, False
        while os.getppid() == self._orders.pid:
            poll_s = min(max(seen.step_limit_s / 20, 0.02), 1.0)
            time.sleep(poll_s)
            beat = self._heartbeat.read()
            if beat.number != seen.number:
                seen, stalled_s, excused_s, is_told = beat, 0.0, 0.0, False
            else:
                stalled_s += poll_s  # Not the clock's time, which runs on in a suspended job.
            if is_told:
                continue
            if self._is_excused(beat, stalled_s):
                excused_s = stalled_s
            is_overdue = stalled_s - excused_s > beat.limit_s
            if is_overdue or (stalled_s > beat.step_limit_s / 2 and self._alarm_is_raised()):
                self._sound_alarm(beat, stalled_s)
                is_told = True

    def _is_excused(self, beat: Beat, stalled_s: float) -> bool:
        """A rank in a pause keeps the others waiting, and says so through a file."""
        if self._orders.world_size == 1:
            return False
        with contextlib.suppress(OSError):
            if beat.is_pause:
                # Not on every poll: a thousand ranks may be in the same evaluation.
                mark = f"{self._orders.rank} {int(4 * time.monotonic() / beat.step_limit_s)}"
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
        return Path(f"{self._orders.folder}-{self._alarms + 1}")

    def _alarm_is_raised(self) -> bool:
        while not self._orders.aborts and (self._alarm / _VERDICT).exists():
            self._alarms += 1  # It came and went while this rank was well.
        return self._alarm.exists()

    def _sound_alarm(self, beat: Beat, stalled_s: float) -> None:
        orders = self._orders
        is_writer = not self._alarm_is_raised()
        folder, self._alarms = self._alarm, self._alarms + 1
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            is_writer = not isinstance(error, FileExistsError)
        report, stacks = self._report(beat, stalled_s)
        place = f"rank {orders.rank}, step {beat.step}, phase {beat.phase}"
        if not _put(folder / f"rank{orders.rank}.txt", f"{place}\n\n{stacks}"):
            _say(f"{place}\n{stacks}")
        _put(folder / f"rank{orders.rank}.json", json.dumps(report))
        incident = self._write_incident(folder, report) if is_writer else _await_incident(folder)
        if orders.aborts and orders.rank:
            self._signal(signal.SIGSTOP)  # Or it would report rank 0's end as a crash.
        is_announced = bool(incident) and orders.rank == 0 and self._ask(ANNOUNCE, incident)
        if is_announced:
            time.sleep(_SINKS_WAIT_S)
        if incident and is_writer and not is_announced:
            _say(incident["message"])
        if orders.aborts:
            if orders.rank:
                # Rank 0 goes first, since a launcher ends all with one.
                time.sleep(1.5 * _SINKS_WAIT_S + _ANSWER_WAIT_S)
            _say(f"killing {place}, because the run hangs. The stacks are in {folder}")
            self._signal(signal.SIGKILL)  # Any other may be caught, or dump core.

    def _signal(self, number: int) -> None:
        if os.getppid() == self._orders.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._orders.pid, number)

    def _report(self, beat: Beat, stalled_s: float) -> tuple[dict[str, Any], str]:
        collectives = self._ask(ASK_COLLECTIVES)
        stacks = self._stacks()
        report = {
            "step": beat.step,
            "phase": beat.phase,
            "in_step": beat.in_step,
            "collectives": -1 if collectives is None else collectives,
            "frame": verdict.innermost_frame(stacks, self._orders.thread),
            "stalled_s": round(stalled_s, 1),
            "limit_s": beat.limit_s,
            "hostname": socket.gethostname(),
        }
        return report, stacks

    def _stacks(self) -> str:
        """`faulthandler` writes them from a signal handler, which needs no GIL."""
        descriptor = self._orders.stacks_fd
        start = end = os.fstat(descriptor).st_size
        self._signal(self._orders.dump_signal)
        for _ in range(20):
            time.sleep(0.1)
            before, end = end, os.fstat(descriptor).st_size
            if start < before == end:
                break
        text = os.pread(descriptor, end - start, start).decode(errors="replace")
        return text or "No stacks: the process is stopped, or stuck in the kernel.\n"

    def _ask(self, question: str, content: Any = None) -> Any:
        """`None` if the rank's own thread does not answer."""
        self._questions += 1
        self._line.settimeout(_ANSWER_WAIT_S)
        with contextlib.suppress(OSError, ValueError), self._line.makefile() as answers:
            self._line.sendall(json.dumps([self._questions, question, content]).encode() + b"\n")
            for number, answer in map(json.loads, answers):
                if number == self._questions:
                    return answer
        return None

    def _write_incident(self, folder: Path, own: dict[str, Any]) -> dict[str, Any]:
        orders, reports = self._orders, {self._orders.rank: own}

        def all_have_reported() -> bool:
            for path in folder.glob("rank*.json"):
                if (rank := int(path.stem.removeprefix("rank"))) not in reports:
                    reports[rank] = json.loads(path.read_text())
            return len(reports) == orders.world_size

        _wait_until(all_have_reported, _REPORTS_WAIT_S)
        found = verdict.judge(reports, orders.world_size, orders.rank)
        outlook = (
            "The job is killed, so that its launcher can start it again."
            if orders.aborts
            else "The job is left running."
        )
        incident = {
            "step": found["step"],
            "time": time.time(),
            "kind": "hang",
            "rank": found["rank"],
            "action": "abort" if orders.aborts else "warn",
            "message": f"{found['message']} {outlook} Read each rank's stacks in {folder}; "
            "if this was only slow, give HangWatchdog a longer timeout.",
            "evidence": {**found["evidence"], "stacks": str(folder)},
        }
        line = json.dumps(incident)
        with contextlib.suppress(OSError):
            Path(orders.incidents).parent.mkdir(parents=True, exist_ok=True)
            with Path(orders.incidents).open("ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        _put(folder / _VERDICT, line)
        return incident


def _await_incident(folder: Path) -> dict[str, Any] | None:
    if not _wait_until((folder / _VERDICT).exists, 2 * _REPORTS_WAIT_S):
        return None
    return dict(json.loads((folder / _VERDICT).read_text()))


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _put(path: Path, text: str) -> bool:
    try:
        with atomic_write(path) as staged:
            staged.write_text(text)
    except OSError:
        return False
    return True


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"stepwatch: {message}", file=sys.stderr, flush=True)


def main() -> None:
    # A scheduler signals every process of a job, and the rank may hang while it saves.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    Sentinel(Orders(*json.loads(sys.argv[1]))).watch()
