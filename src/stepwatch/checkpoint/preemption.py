"""`Preemption`: finishes the step, saves and exits when the job is about to be killed."""

import functools
import math
import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import pydantic

from stepwatch.api.callback import Callback, ResultsNeeded
from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Checkpoint
from stepwatch.api.run import Run
from stepwatch.cluster import restarts, slurm, torchrun
from stepwatch.utils.configurable import WHOLE, UserPath
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.messages import warn
from stepwatch.utils.notebooks import in_notebook

_DEFAULT_SIGNALS = tuple(name for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
_MAX_MARGIN_S = 120.0
_CTRL_C = "SIGINT"
_END_OF_TORCHRUN = "the end of torchrun"
_shielded: set[int] = set()  # The signals that forked children ignore.


def _signal(value: Any) -> signal.Signals:
    names = signal.Signals.__members__
    found = names.get(f"SIG{value.upper().removeprefix('SIG')}") if isinstance(value, str) else None
    found = found or next((each for each in names.values() if each == value), None)
    if found is None:
        raise ConfigError(unknown("signal", value, names))
    if found.name in ("SIGKILL", "SIGSTOP"):
        raise ConfigError(f"{found.name} cannot be caught")
    return found


if TYPE_CHECKING:
    Signal: TypeAlias = int | str
else:
    Signal = Annotated[
        Any,
        pydantic.PlainValidator(_signal),
        pydantic.WithJsonSchema({"type": ["string", "integer"]}),
    ]


class SignalCatcher:
    """Records signals without acting on them. A second Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.caught: signal.Signals | None = None
        self._interrupts = 0
        self._old_handlers: dict[int, Any] = {}
        _shield_forked_children()
        for number in {*numbers, signal.SIGINT}:
            self._old_handlers[number] = signal.signal(number, self._record)
        _shielded.update(self._old_handlers)

    def restore(self) -> None:
        _shielded.difference_update(self._old_handlers)
        while self._old_handlers:
            number, handler = self._old_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, frame: FrameType | None) -> None:
        self.caught = self.caught or signal.Signals(number)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts > 1:
            raise KeyboardInterrupt


@functools.cache
def _shield_forked_children() -> None:
    """Register the fork hook once, since it cannot be removed. It is a no-op outside a run."""
    if hasattr(os, "register_at_fork") and hasattr(signal, "sigwaitinfo"):
        os.register_at_fork(after_in_child=_ignore_outside_signals)


def _ignore_outside_signals() -> None:
    """In a forked child, ignore the preemption signals unless the parent sends them.

    Schedulers signal every process of a job, and a dead loader worker would crash the step. A
    signal handler would not work: torch sets its own in each worker, and Python's cannot see the
    sender.
    """
    numbers, parent = set(_shielded), os.getppid()
    if not numbers:
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def listen() -> None:
        while signal.sigwaitinfo(numbers).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    threading.Thread(target=listen, name="stepwatch-signals", daemon=True).start()


class Preemption(Callback):
    """Finishes the step, saves and exits on a signal, a flag file or an approaching time limit.

    If any one rank sees a cause, all ranks stop together and record a `preemption` incident. Run
    the same command again to resume. Without a `CheckpointSaver` that saves full checkpoints, the
    checkpoint goes to the run folder.
    """

    needs = ("checkpoints",)
    critical = True

    signals: tuple[Signal, ...] = _DEFAULT_SIGNALS
    """The signals that preempt the run, as names such as `SIGTERM` or as numbers.

    A first Ctrl-C preempts too, and a second one aborts. In MindSpore, Ctrl-C counts as `SIGTERM`.
    """

    flag_dir: UserPath | None = None
    """A folder to watch for a flag file. With `None`, there is no flag.

    The run is preempted when `<flag_dir>/<job_id>` is created or touched during this launch.
    """

    job_id: int | str | None = None
    """The job's ID, for `flag_dir` and `requeue`. With `None`, it is `SLURM_JOB_ID`.

    In a job array, `requeue` then applies to this task alone.
    """

    time_limit: Seconds | None = None
    """The wall time that this launch may train for, in seconds or as a string such as `3h50m`.

    From Slurm 23.02 on, the job's end time applies too. With `None`, that is the only limit.
    """

    requeue: bool = False
    """If true, have Slurm queue the job again after the save, except after `scancel` or Ctrl-C.

    A job that has started from the same step three times is stopped.
    """

    exit_code: Annotated[int, pydantic.Field(ge=0, le=255), WHOLE] | None = 143
    """The process's exit code, from 0 to 255. With `None`, training returns instead of exiting.

    In a notebook, it always returns after an interrupt.
    """

    margin: Seconds | None = None
    """The time to reserve for saving before the time limit, in addition to two steps.

    It is in seconds or a string such as `5min`. With `None`, it is a tenth of the limit, but at
    most 2 minutes.
    """

    _catcher: SignalCatcher | None = None
    _flag: Path | None = None

    def on_before_start(self, ranks: Ranks) -> None:
        self._find_flag()  # One that is raised while the checkpoint loads must count as new.

    def on_start(self, run: Run) -> None:
        given = None if self.job_id is None else str(self.job_id)
        self._job = given or slurm.job_id() or ""
        if not self._job and (self.flag_dir or self.requeue):
            raise ConfigError("Preemption needs a job_id for flag_dir and requeue, outside Slurm")
        if self.requeue:
            restarts.check_progress(run, self._job)
        self._cause: str | None = None
        self._saved_step = run.clock.step
        self._launcher = os.getppid() if torchrun.is_launcher() else None
        self._find_flag()
        self._next_check = 0.0
        self._step_s = 0.0
        self._deadline = self._find_deadline()
        if threading.current_thread() is threading.main_thread():
            self._catcher = SignalCatcher(map(int, self.signals))
        else:
            run.warn("Preemption catches no signal, since training is not on the main thread")

    def on_batch_end(self, run: Run) -> None:
        if self._cause is None:
            self._cause = self._find_cause()
            if self._cause:
                run.request_preemption(self._cause)

    def on_step_end(self, run: Run) -> None:
        self._step_s = run.update.duration_s
        self.on_batch_end(run)

    def on_stage_end(self, run: Run) -> None:
        if run.stage != "train":
            self.on_batch_end(run)

    def on_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        if not checkpoint.weights_only:
            self._saved_step = checkpoint.step

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "never"

    def on_finish(self, run: Run) -> None:
        restarts.forget(run)

    def on_close(self, run: Run) -> None:
        catcher, self._catcher, self._flag = self._catcher, None, None
        if catcher:
            catcher.restore()

    def on_preempted(self, run: Run, folder: str) -> None:
        rank, cause = min(run.ranks.gather(self._cause).items(), default=(0, "a request"))
        requeues, outlook = run.ranks.on_rank_zero(lambda: self._outlook(cause))
        if run.rank == 0:
            why = "The save has failed" if run.may_save else "Saving is forbidden"
            saved = f"{why}, so there are only earlier checkpoints, if any, in"
            if run.may_save and self._saved_step == run.clock.step:
                saved = "The run is saved in"
            run.report(
                "preemption",
                f"Stopped after step {run.clock.step} because of {cause} on rank {rank}. "
                f"{saved} {folder}; {outlook}.",
                action="requeue" if requeues else "stop",
                evidence={"cause": cause, "seen_on_rank": rank, "folder": folder},
            )
        if self.exit_code is None or (cause == _CTRL_C and in_notebook()):
            if requeues and run.rank == 0:
                self._requeue()
            return
        # After a signal, torchrun has had it too and is ending, or the user wants the restart.
        is_final = not (cause.startswith("SIG") or cause == _END_OF_TORCHRUN)
        ends_torchrun = is_final and self.exit_code != 0 and torchrun.would_restart()
        leave = functools.partial(self._leave, run, requeues=requeues, ends_torchrun=ends_torchrun)
        run.request_exit(self.exit_code, after_close=leave if requeues or ends_torchrun else None)

    def _outlook(self, cause: str) -> tuple[bool, str]:
        """Return whether to requeue the job, and what happens next in words."""
        by_hand = f"run {'the cell again' if in_notebook() else 'the same command'} to resume"
        if not self.requeue or cause == _CTRL_C:
            return False, by_hand
        try:
            fate = slurm.fate(self._job)
        except slurm.SlurmError as error:
            return False, f"{error}, so submit the job again to resume"
        return fate == "requeue", {
            "requeue": "the job will be queued again",
            "queued": "Slurm has queued the job again",
            "cancelled": "the job was cancelled, so it is not queued again. Submit it to resume",
        }[fate]

    def _leave(self, run: Run, *, requeues: bool, ends_torchrun: bool) -> None:
        """Slurm and torchrun both answer with SIGTERM, which must not cut the exit short."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        run.ranks.barrier()
        if requeues and run.rank == 0:
            self._requeue()
        if ends_torchrun and run.local_rank == 0:
            torchrun.end_agent()

    def _find_cause(self) -> str | None:
        if self._catcher and self._catcher.caught:
            return self._catcher.caught.name
        # torchrun is killed by signals that it does not forward, and its workers are orphaned.
        if self._launcher not in (None, os.getppid()):
            return _END_OF_TORCHRUN
        now = time.monotonic()
        if now + 2 * self._step_s >= self._deadline:
            return "the time limit"
        if self._flag and now >= self._next_check:
            state = self._flag_state()
            # Check less often on a slow file system, so that checks take at most 1% of the time.
            self._next_check = now + 100 * (time.monotonic() - now)
            if state not in (None, self._old_flag):
                return f"the flag {self._flag}"
        return None

    def _find_flag(self) -> None:
        name = os.environ.get("SLURM_JOB_ID") if self.job_id is None else str(self.job_id)
        flag = self.flag_dir / name if self.flag_dir and name else None
        if flag != self._flag:
            self._flag = flag
            self._old_flag = self._flag_state()

    def _flag_state(self) -> tuple[int, int] | None:
        try:
            status = self._flag.stat() if self._flag else None
        except OSError:
            return None
        return (status.st_ino, status.st_mtime_ns) if status and self._is_flag(status) else None

    def _is_flag(self, status: os.stat_result) -> bool:
        return True

    def _find_deadline(self) -> float:
        limits = [] if self.time_limit is None else [as_seconds(self.time_limit)]
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            limits.append(int(end) - time.time())
        limit = min(limits, default=math.inf)
        margin = min(limit / 10, _MAX_MARGIN_S) if self.margin is None else as_seconds(self.margin)
        return time.monotonic() + limit - margin

    def _requeue(self) -> None:
        try:
            slurm.requeue(self._job)
        except slurm.SlurmError as error:
            warn(f"{error}; submit the job again by hand")
