"""`Profiler`: `torch.profiler` over scheduled windows."""

import tempfile
from pathlib import Path
from typing import Any

import pydantic

from stepwatch.api.run import Run
from stepwatch.api.schedules import Fixed, When
from stepwatch.gpu.tool import Turns, Windowed
from stepwatch.utils.configurable import Count


class Profiler(Windowed):
    """Writes a Chrome trace and a table of the top operators for each window, on a CPU too."""

    needs = ("torch",)

    schedule: When = pydantic.Field(default_factory=lambda: Fixed(5, 3))
    """The steps to trace. Add `& GlobalRank(0)` to leave the other ranks out."""
    record_shapes: bool = False
    """Record the operators' input shapes."""
    profile_memory: bool = False
    """Record allocations."""
    with_stack: bool = False
    """Record Python stacks."""
    top: Count = 25
    """Rows in the table."""

    # torch keeps all of a trace in memory.
    _max_turns: float = 50
    _profile: Any = None

    def on_start(self, run: Run) -> None:
        self._turns = Turns(self.schedule)

    def _open(self, run: Run) -> None:
        from torch.profiler import ProfilerActivity, profile

        activities = [ProfilerActivity.CPU]
        if run.host.device.cuda_index is not None:
            activities.append(ProfilerActivity.CUDA)
        started = profile(
            activities=activities,
            record_shapes=self.record_shapes,
            profile_memory=self.profile_memory,
            with_stack=self.with_stack,
            acc_events=True,
        )
        started.start()
        self._profile = started

    def _finish(self, run: Run, name: str | None) -> None:
        profile, self._profile = self._profile, None
        profile.stop()
        if name is None:
            return
        artifacts = run.artifacts
        with tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(str(plain := Path(scratch, "trace.json")))
            artifacts.copy(plain, f"profiler/{name}.trace.json.gz")
        order = (
            "self_cpu_time_total"
            if run.host.device.cuda_index is None
            else "self_device_time_total"
        )
        operators = profile.key_averages(group_by_input_shape=self.record_shapes)
        artifacts.write(f"profiler/{name}.txt", operators.table(sort_by=order, row_limit=self.top))
