"""`Nsys`: Nsight Systems reports of scheduled windows."""

import dataclasses
import difflib
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import pydantic

from stepwatch.api.ranks import Ranks
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.nsys import command, restart
from stepwatch.gpu.tool import Turns, Windowed, warn_idle
from stepwatch.utils.configurable import WHOLE, UserPath, fields_of
from stepwatch.utils.errors import ArgumentError, Problem, StepwatchError, unknown
from stepwatch.utils.messages import warn

_HAS_RESTARTED = "STEPWATCH_NSYS_RESTARTED"
_SUFFIX = ".nsys-rep"


class Nsys(Windowed):
    """Captures scheduled steps with Nsight Systems, and writes a report for each window.

    nsys must be loaded when a process starts, so this callback restarts your program from its first
    line when the run begins. The reports go to `artifacts/nsys/`.
    """

    needs = ("torch",)
    extra_arguments_field = "flags"

    ranks: list[Annotated[int, pydantic.Field(ge=0), WHOLE]] | None = None
    """A list of the global ranks to capture. By default all."""
    output_path_prefix: UserPath | None = None
    """A folder that gets a copy of each report. By default no copy is made."""
    schedule: When | None = None
    """The steps to capture: a number of steps, a time string or a schedule. Consecutive steps go
    into one report. Without a schedule, the callback does nothing."""
    compress: bool = True
    """If true, gzip the reports."""
    record_shapes: bool = False
    """If true, add input shapes to the NVTX ranges of torch's operators. This needs CUDA."""
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A mapping of flags for `nsys launch` or `nsys start`, with underscores for dashes, such as
    `cuda_memory_usage`. You can also pass them directly, beside the other arguments. Unless you
    override them, `trace` is `cuda,nvtx`, and `sample` and `cpuctxsw` are `none`."""

    _idle_reason: str | None = None
    _capture: ExitStack | None = None

    def __post_init__(self) -> None:
        # nsys may not be installed, so only check for misspellings of this class's own arguments.
        names = list(fields_of(type(self)))
        typos = [key for key in self.flags if difflib.get_close_matches(key, names, cutoff=0.85)]
        problems = [Problem((key,), unknown("argument", key, names)) for key in typos]
        reserved = [key for key in self.flags if command.dashed(key) in command.RESERVED_FLAGS]
        problems += [Problem((key,), "Nsys sets this flag itself") for key in reserved]
        if problems:
            raise ArgumentError(problems, type(self).__name__)

    def on_before_start(self, ranks: Ranks) -> None:
        is_chosen = self._is_chosen(ranks.rank)
        reason = None
        if self.schedule is None:
            reason = "it has no schedule"
        elif is_chosen and command.find() is None:
            reason = command.HOW_TO_GET_IT
        elif not any(map(self._is_chosen, range(ranks.world_size))):
            reason = f"this run has none of the ranks {self.ranks}"
        is_ready = _HAS_RESTARTED in os.environ or command.SESSION_VARIABLE in os.environ
        if reason is None and not is_ready and (why := restart.why_impossible(ranks)):
            reason = f"{why}. Start the program with `nsys launch` yourself."
        self._idle_reason = next(iter(ranks.gather(reason).values()), None)
        if self._idle_reason is None and not is_ready:
            self._restart(ranks, is_chosen)

    def on_start(self, run: Run) -> None:
        self._turns = None
        if self._idle_reason:
            warn_idle(self, run, self._idle_reason)
        elif self.schedule is not None and self._is_chosen(run.rank):
            self._start_flags = command.flags(self.flags)["start"]
            self._turns = Turns(self.schedule)

    def _is_chosen(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks

    def _restart(self, ranks: Ranks, is_chosen: bool) -> None:
        """Restart every rank, captured or not, because all must form a new process group."""
        launch_flags = command.flags(self.flags)["launch"] if is_chosen else []
        environment, failure = dict(os.environ), None
        try:
            environment = command.open_session(launch_flags) if is_chosen else environment
        except (OSError, StepwatchError) as error:
            failure = str(error)
        if failures := ranks.gather(failure):
            self._idle_reason = next(iter(failures.values()))
            return
        environment |= {_HAS_RESTARTED: "1", **restart.new_rendezvous(ranks)}
        if ranks.rank == 0:
            warn("restarting the program, so that nsys can trace it")
        restart.restart(environment)

    def _start_recording(self, run: Run) -> None:
        with ExitStack() as capture:
            self._scratch = Path(capture.enter_context(tempfile.TemporaryDirectory()))
            driver.synchronize()  # Earlier steps' kernels must not fall into the window.
            try:
                command.run(
                    "start", _session(), f"--output={self._scratch}/report", *self._start_flags
                )
            except StepwatchError as error:
                self._turns = self._window = None
                run.warn_here(
                    f"Nsys is idle: {error} It cannot work under `nsys profile`, nor share a "
                    "session with another rank."
                )
                return
            self._operators = ExitStack()
            self._capture = capture.pop_all()
        if run.host.device.cuda_index is not None:
            try:
                ranges = driver.operator_ranges(record_shapes=self.record_shapes)
                self._operators.enter_context(ranges)
            except RuntimeError as error:  # torch has one profiler, and Profiler may be using it.
                run.warn_here(f"Nsys cannot add ranges for torch's operators ({error})")

    def _stop_recording(self, run: Run, name: str | None) -> None:
        capture, self._capture = self._capture, None
        assert capture is not None
        with capture:
            try:
                self._operators.close()  # This waits for the window's kernels.
            finally:
                command.run("stop", _session())  # It returns once the report is complete.
            if name is not None:
                self._save_report(run, self._scratch / f"report{_SUFFIX}", name)

    def _save_report(self, run: Run, report: Path, name: str) -> None:
        name += _SUFFIX + ".gz" * self.compress
        path = run.artifacts.copy(report, f"nsys/{name}")
        if self.output_path_prefix:
            self.output_path_prefix.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.output_path_prefix / name)


def _session() -> str:
    return f"--session={os.environ[command.SESSION_VARIABLE]}"
