"""`HangWatchdog`, and the code in the training process that feeds its sentinel."""

import contextlib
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
from typing import Literal

from stepwatch.api.callback import Callback, read_only
from stepwatch.api.clock import Phase
from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.records import Incident
from stepwatch.api.run import Run
from stepwatch.guards.hang import sentinel
from stepwatch.guards.hang.sentinel import Beat, Heartbeat
from stepwatch.run_folder import layout
from stepwatch.utils.errors import UnsupportedError
from stepwatch.utils.messages import warn

_STEP_FACTOR = 10
_EARLY_FACTOR = 2
# torch.compile and DDP finish setting up only in the second and third step.
_LEARNING_STEPS = 3

_ROOT = Path(sentinel.__file__).parents[3]
_PROGRAM = f"import sys; sys.path.append({str(_ROOT)!r}); import {sentinel.__name__} as s; s.main()"


class Timeouts:
    """The timeout for each phase of a run. Without `fixed_s`, it learns the one for steps."""

    def __init__(
        self,
        *,
        fixed_s: float | None,
        least_s: float,
        first_step_s: float,
        evaluation_s: float,
        saving_s: float,
    ) -> None:
        self.step_s = least_s if fixed_s is None else fixed_s
        self._learns = fixed_s is None
        self._first_step_s = first_step_s
        self._pauses: dict[Phase, float] = {
            "evaluation": evaluation_s,
            "saving": saving_s,
            "idle": max(evaluation_s, saving_s),
        }
        self._since = time.monotonic()
        self._factor = 0

    def allowance(self, phase: Phase, steps_done: int) -> float | None:
        """Learn from the last phase. Return the new phase's timeout, or `None` to use `step_s`."""
        is_early = steps_done < (_LEARNING_STEPS if self._learns else 1)
        allowance = self._pauses.get(phase)
        if self._learns:
            now = time.monotonic()
            self.step_s = max(self.step_s, self._factor * (now - self._since))
            self._since = now
            # Early steps count too: a later recompilation takes about as long as the first one.
            self._factor = 0 if allowance else _EARLY_FACTOR if is_early else _STEP_FACTOR
        if is_early:
            allowance = max(allowance or 0.0, self._first_step_s)
        return allowance and max(allowance, self.step_s)


class SentinelLink:
    """Starts a rank's sentinel, and answers its requests from a thread, which needs the GIL."""

    def __init__(self, run: Run, folder: Path, first: Beat, *, aborts: bool) -> None:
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
                str(folder),
                str(layout.rank_folder(run.folder, run.rank) / layout.INCIDENTS),
                number,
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
                answer: int | None = True
                if question == sentinel.ANNOUNCE:
                    self._run.forward_incident(Incident(**content))
                else:
                    ranks = self._run.ranks
                    answer = ranks.collectives_begun() if ranks.is_connected else None
                self._socket.sendall(json.dumps([number, answer]).encode() + b"\n")
        if not self._is_closing:
            rank = self._run.rank
            warn(f"HangWatchdog's process for rank {rank} has died, so hangs are not detected")


class HangWatchdog(Callback):
    """Detects a hang, writes each rank's stacks, names the stuck rank and kills the job.

    The stacks go to `artifacts/` in the run folder, which all nodes must share. It needs POSIX
    signals.
    """

    critical = True

    timeout: Seconds | None = None
    """How long one phase of a step may take, in seconds or as a time string such as `5min`. If
    unset, the timeout is learned: 10 times the longest phase so far. Phases of the first three
    steps, which may compile, count only 2 times."""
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

    _link: SentinelLink | None = None

    def on_start(self, run: Run) -> None:
        if not hasattr(faulthandler, "register"):
            raise UnsupportedError("HangWatchdog needs POSIX signals, which Windows does not have")
        self._limits = Timeouts(
            fixed_s=None if self.timeout is None else as_seconds(self.timeout),
            least_s=as_seconds(self.min_timeout),
            first_step_s=as_seconds(self.first_step_timeout),
            evaluation_s=as_seconds(self.evaluation_timeout),
            saving_s=as_seconds(self.save_timeout),
        )
        self._first_step = run.clock.step
        self._beat = Beat(0, run.clock.step, 0, "idle", 0.0, 0.0, True)
        name = run.ranks.on_rank_zero(
            lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        )
        self._folder = run.artifacts.folder / f"hang-{name}"
        self._link = SentinelLink(
            run, self._folder, self._next_beat(run, "idle"), aborts=self.action == "abort"
        )

    def on_close(self, run: Run) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
            Path(f"{self._folder}.busy").unlink(missing_ok=True)

    @read_only
    def on_phase(self, run: Run, phase: Phase) -> None:
        if self._link:
            self._link.heartbeat.write(self._next_beat(run, phase))

    def _next_beat(self, run: Run, phase: Phase) -> Beat:
        last, limits = self._beat, self._limits
        allowance = limits.allowance(phase, run.clock.step - self._first_step)
        step = run.clock.step + 1 if phase == "data" else run.step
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
