"""`HangWatchdog`, and the code in the training process that feeds its sentinel."""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Literal

from stepwatch.api.callback import Callback, ResultsNeeded, read_only
from stepwatch.api.clock import Phase
from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.records import Incident
from stepwatch.api.run import Run
from stepwatch.cluster import restarts, slurm
from stepwatch.guards.hang import nccl, sentinel
from stepwatch.guards.hang.heartbeat import Beat, Heartbeat
from stepwatch.guards.hang.timeouts import Timeouts
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import ConfigError, UnsupportedError
from stepwatch.utils.messages import warn

_ROOT = Path(sentinel.__file__).parents[3]
_PROGRAM = f"import sys; sys.path.append({str(_ROOT)!r}); import {sentinel.__name__} as s; s.main()"


class SentinelLink:
    """Starts a rank's sentinel, and answers its requests from a thread, which needs the GIL."""

    def __init__(
        self, run: Run, folder: Path, first: Beat, *, aborts: bool, job: str | None
    ) -> None:
        self._run = run
        self._is_closing = False
        with contextlib.ExitStack() as parts:
            memory, stacks = (parts.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self.heartbeat = Heartbeat(memory.fileno())
            parts.callback(self.heartbeat.close)
            self.heartbeat.write(first)
            # Prefer a signal that no job scheduler sends.
            number = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
            faulthandler.register(number, stacks, all_threads=True)
            parts.callback(faulthandler.unregister, number)
            self._socket, theirs = socket.socketpair()
            parts.enter_context(self._socket)
            descriptors = memory.fileno(), stacks.fileno(), theirs.fileno()
            settings = sentinel.Settings(
                os.getpid(),
                threading.get_ident(),
                run.rank,
                run.world_size,
                aborts,
                job,
                str(folder),
                str(layout.rank_folder(run.folder, run.rank) / layout.INCIDENTS),
                number,
                _kill_signal(parts),
                *descriptors,
            )
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _PROGRAM, json.dumps(settings)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            self._thread = threading.Thread(target=self._answer, name="stepwatch-hang", daemon=True)
            self._thread.start()
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._is_closing = True
        with self._parts:
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._thread.join()

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile() as questions:
            for number, question, content in map(json.loads, questions):
                answer: object = True
                if question == sentinel.ANNOUNCE:
                    self._run.forward_incident(Incident(**content))
                else:
                    ranks = self._run.ranks
                    answer = None
                    if ranks.is_connected:
                        answer = {"collectives": ranks.collectives_begun(), **nccl.progress()}
                self._socket.sendall(json.dumps([number, answer]).encode() + b"\n")
        if not self._is_closing:
            rank = self._run.rank
            warn(f"HangWatchdog's process for rank {rank} has died, so hangs are not detected")


def _kill_signal(undo: contextlib.ExitStack) -> int:
    """Return a signal that ends this process, whatever its threads are doing."""
    if os.getpid() != 1:
        return signal.SIGKILL
    # From inside its container, PID 1 gets only signals that it handles. This handler needs no GIL.
    number, libc = signal.SIGRTMIN + 8, ctypes.CDLL(None)
    libc.signal(number, libc["_exit"])
    undo.callback(libc.signal, number, None)
    return number


def _killed_steps(run: Run) -> list[tuple[int, float]]:
    return [
        (each["step"], max(report["limit_s"] for report in each["evidence"]["ranks"].values()))
        for each in read_incidents(run.folder)
        if (each["kind"], each["action"]) == ("hang", "abort") and each["evidence"].get("ranks")
    ]


class HangWatchdog(Callback):
    """Detects a hang, writes each rank's stacks, names the stuck rank and kills the job.

    The stacks go to `artifacts/` in the run folder, which all nodes must share. It needs POSIX
    signals.
    """

    critical = True

    timeout: Seconds | None = None
    """How long one phase of a step may take, in seconds or as a time string such as `5min`. If
    unset, the timeout is learned: 10 times the longest phase so far. Phases of the first three
    steps, which may compile, count only 2 times. A resume keeps what was learned."""
    action: Literal["abort", "warn"] = "abort"
    """What to do after writing the stacks and the incident. `abort` kills all ranks, and `warn`
    leaves the job running."""
    min_timeout: Seconds = 60
    """The lower bound of a learned timeout, in seconds or as a time string."""
    first_step_timeout: Seconds = "30min"
    """The timeout in the first step, which may compile, in seconds or as a time string. If
    `timeout` is unset, it applies to the first three steps."""
    evaluation_timeout: Seconds = "30min"
    """The timeout for each batch of an evaluation, in seconds or as a time string. If stepwatch
    does not see the batches, it applies to the whole evaluation."""
    save_timeout: Seconds = "30min"
    """The timeout for saving a checkpoint, in seconds or as a time string."""
    requeue: bool = False
    """If true, have Slurm queue the job again after an abort. A job that has started from the same
    step three times is stopped."""

    _link: SentinelLink | None = None
    _learned_s: float = 0.0

    def on_start(self, run: Run) -> None:
        if not hasattr(faulthandler, "register"):
            raise UnsupportedError("HangWatchdog needs POSIX signals, which Windows does not have")
        job = slurm.job_id() if self.requeue and self.action == "abort" else None
        if self.requeue and job is None:
            raise ConfigError('HangWatchdog(requeue=True) needs a Slurm job and action="abort"')
        if job:
            restarts.check_progress(run, job)
        if not run.clock.step:
            self._learned_s = 0.0
        self._limits = Timeouts(
            fixed_s=None if self.timeout is None else as_seconds(self.timeout),
            least_s=max(as_seconds(self.min_timeout), self._learned_s),
            first_step_s=as_seconds(self.first_step_timeout),
            evaluation_s=as_seconds(self.evaluation_timeout),
            saving_s=as_seconds(self.save_timeout),
            killed=dict(run.ranks.on_rank_zero(lambda: _killed_steps(run))),
        )
        self._first_step = run.clock.step
        self._beat = Beat(0, run.clock.step, 0, "idle", 0.0, 0.0, True)
        name = run.ranks.on_rank_zero(
            lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        )
        self._folder = run.artifacts.folder / f"hang-{name}"
        first, aborts = self._next_beat(run, "idle"), self.action == "abort"
        self._link = link = SentinelLink(run, self._folder, first, aborts=aborts, job=job)
        self._limits.longest_stall = lambda: link.heartbeat.longest_stall(self._beat)

    def on_finish(self, run: Run) -> None:
        restarts.forget(run)

    def on_close(self, run: Run) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
            del self._limits
            for mark in sentinel.MARKS:
                Path(f"{self._folder}.{mark}").unlink(missing_ok=True)

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "never"

    def state_dict(self) -> dict[str, Any]:
        return {"learned_s": self._learned_s}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learned_s = state.get("learned_s", 0.0)

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        if self._link:
            self._link.heartbeat.write(self._next_beat(run, phase))

    def _next_beat(self, run: Run, phase: Phase) -> Beat:
        last, limits = self._beat, self._limits
        step, before_s = run.clock.step + 1 if phase == "data" else run.step, limits.step_s
        allowance = limits.allowance(phase, step, run.clock.step - self._first_step)
        if limits.step_s > before_s:
            self._learned_s = limits.step_s
        self._beat = Beat(
            last.number + 1,
            step,
            last.in_step + 1 if step == last.step else 0,
            phase,
            allowance or limits.step_s,
            limits.step_s,
            allowance is not None,
        )
        return self._beat
