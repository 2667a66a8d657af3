"""`MemoryObserver`: shows what held the GPU's memory when it ran out."""

import dataclasses
import functools
import pickle
from contextlib import ExitStack
from typing import Any

from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.memory import analysis
from stepwatch.gpu.memory.analysis import flamegraph, format_bytes
from stepwatch.gpu.tool import Periodic, Turns, warn_idle
from stepwatch.utils.configurable import fields_of
from stepwatch.utils.errors import ArgumentError, Problem, describe, unknown

_HISTORY = {"max_entries": 100_000, "stacks": "python"}
_HISTORY_OPTIONS = (
    *_HISTORY,
    *("enabled", "context", "device", "clear_history"),
    *("compile_context", "global_record_annotations", "skip_actions"),
)
_MAX_SURVIVED, _MAX_CYCLES, _SITES = 3, 10, 5


class MemoryObserver(Periodic):
    """Records CUDA allocations, and writes a snapshot when memory runs out or on a schedule.

    The files go to `artifacts/memory/`. An out-of-memory error (OOM) also gets an `oom` incident
    that names the lines of code that hold the most memory.
    """

    needs = ("torch",)
    extra_arguments_field = "history"

    flamegraph: bool = True
    """If true, draw each snapshot as a flame graph in an SVG file."""
    reset_memory_history: bool = False
    """If true, clear the recorded history after each snapshot."""
    snapshot_pickle: bool = False
    """If true, also write scheduled snapshots as pickles for PyTorch's memory viewer. The snapshot
    of an OOM is always written as a pickle."""
    tensor_cycles: bool = False
    """If true, write an HTML page for each of the first ten reference cycles that held a CUDA
    tensor. This is slow."""
    schedule: When | None = None
    """The steps after which to take a snapshot: a number of steps, a time string or a schedule. By
    default there are no scheduled snapshots."""
    oom: bool = True
    """If true, take a snapshot and report an incident when memory runs out."""
    history: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A mapping of arguments for `torch.cuda.memory._record_memory_history`. You can also pass them
    directly, beside the other arguments. Unless you override them, `max_entries` is 100,000 and
    `stacks` is `python`."""

    _installed: ExitStack | None = None
    _oom_snapshot: driver.Snapshot | None = None

    def __post_init__(self) -> None:
        known = [*_HISTORY_OPTIONS, *fields_of(type(self))]
        invalid = [key for key in self.history if key not in _HISTORY_OPTIONS]
        problems = [Problem((key,), unknown("argument", key, known)) for key in invalid]
        if self.schedule is not None and not (self.flamegraph or self.snapshot_pickle):
            problems.append(Problem(("schedule",), "set flamegraph or snapshot_pickle too"))
        if problems:
            raise ArgumentError(problems, type(self).__name__)

    def on_start(self, run: Run) -> None:
        self._turns = self._oom_snapshot = None
        self._survived = self._cycles = 0
        self._has_closed = False
        if reason := driver.why_no_cuda():
            warn_idle(self, run, reason)
            return
        self._installed = installed = ExitStack()
        if not driver.is_recording_history():  # A recording that the user started stays on.
            installed.callback(driver.record_history, None)
        if self.tensor_cycles:
            installed.callback(driver.on_tensor_cycle(functools.partial(self._write_cycle, run)))
        driver.record_history(_HISTORY | self.history)
        if self.oom:
            installed.callback(driver.on_out_of_memory(self._keep_snapshot))
        if self.schedule is not None:
            self._turns = Turns(self.schedule)

    def on_batch_end(self, run: Run) -> None:
        self._report_survived(run)
        super().on_batch_end(run)

    def on_close(self, run: Run) -> None:
        installed, self._installed = self._installed, None
        with installed or ExitStack():
            is_new, self._has_closed = not self._has_closed, True
            if is_new and self.oom and driver.is_out_of_memory(run.error):
                snapshot, self._oom_snapshot = self._oom_snapshot, None
                if snapshot is None and installed:  # The OOM came from cuBLAS or NCCL.
                    snapshot = driver.snapshot()
                self._report(run, snapshot, is_fatal=True)
            self._report_survived(run)

    def _keep_snapshot(self) -> None:
        """Only keep the snapshot for now: a library may catch the OOM and use less memory."""
        self._oom_snapshot = driver.snapshot()

    def _report_survived(self, run: Run) -> None:
        snapshot, self._oom_snapshot = self._oom_snapshot, None
        if snapshot is not None and self._survived < _MAX_SURVIVED:
            self._survived += 1
            self._report(run, snapshot, is_fatal=False)

    def _act(self, run: Run, turn: str) -> None:
        self._write(run, driver.snapshot(), turn, keeps_pickle=self.snapshot_pickle)

    def _write(
        self, run: Run, snapshot: driver.Snapshot, moment: str, *, keeps_pickle: bool
    ) -> list[str]:
        name, artifacts, files = f"memory/rank{run.rank}-{moment}", run.artifacts, []
        with run.paused():
            if keeps_pickle:
                files.append(artifacts.write(f"{name}.pickle", pickle.dumps(snapshot)))
            if self.flamegraph:
                drawing = flamegraph(analysis.stacks(snapshot), f"Rank {run.rank}, {moment}")
                files.append(artifacts.write(f"{name}.svg", drawing))
        if self.reset_memory_history and self._installed:
            driver.record_history(None)
            driver.record_history(_HISTORY | self.history)
        return list(map(str, files))

    def _report(self, run: Run, snapshot: driver.Snapshot | None, *, is_fatal: bool) -> None:
        place = f"step {run.step}" if run.stage == "train" else f"{run.stage} at step {run.step}"
        message = f"Out of memory in {place}{'' if is_fatal else ', but the run continued'}."
        evidence: dict[str, Any] = {}
        advice = "Use smaller batches with more accumulation, or activation checkpointing."
        if snapshot is not None:
            allocated, reserved = analysis.totals(snapshot)
            largest = analysis.largest_sites(snapshot, _SITES)
            listed = "; ".join(f"{format_bytes(size)} at {site}" for site, size in largest)
            message += f" PyTorch had allocated {format_bytes(allocated)}."
            message += f" The largest allocation sites are: {listed or 'none'}."
            evidence = {"allocated_bytes": allocated, "reserved_bytes": reserved}
            evidence["sites"] = [{"site": site, "bytes": size} for site, size in largest]
            if reserved - allocated > reserved / 5:
                advice = (
                    f"Another {format_bytes(reserved - allocated)} is reserved but fragmented: try "
                    f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {advice}"
                )
            moment = f"oom-step{run.step}" + ("" if is_fatal else f"-survived{self._survived}")
            try:
                evidence["files"] = self._write(run, snapshot, moment, keeps_pickle=True)
                advice += f" Open {evidence['files'][0]} at pytorch.org/memory_viz."
            except OSError as error:
                advice += f" The snapshot could not be written ({describe(error)})."
        action = "raise" if is_fatal else "continue"
        run.report("oom", f"{message} {advice}", action=action, evidence=evidence)

    def _write_cycle(self, run: Run, page: str) -> None:
        self._cycles += 1
        if self._cycles <= _MAX_CYCLES:
            name = f"memory/rank{run.rank}-step{run.step}-cycle{self._cycles}.html"
            path = run.artifacts.write(name, page)
            run.warn_here(f"a reference cycle has held a CUDA tensor; see {path}")
