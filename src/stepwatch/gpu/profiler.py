"""`Profiler`: `torch.profiler` over scheduled windows."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from stepwatch.api.run import Run
from stepwatch.api.schedules import Fixed, When
from stepwatch.gpu.tool import Turns, Windowed
from stepwatch.utils.configurable import Count


class Profiler(Windowed):
    """Runs `torch.profiler` on scheduled steps, and writes a trace and a table of operators.

    Each window of up to 50 consecutive steps gets its own files in `artifacts/profiler/`. It also
    works without a GPU.
    """

    needs = ("torch",)

    schedule: When = dataclasses.field(default_factory=lambda: Fixed(5, 3))
    """The steps to trace: a number of steps, a time string or a schedule. Combine it with a
    `GlobalRank` schedule to trace only some ranks."""
    record_shapes: bool = False
    """If true, record the operators' input shapes, and group the table by them."""
    profile_memory: bool = False
    """If true, record memory allocations."""
    with_stack: bool = False
    """If true, record the Python stack of each operator."""
    top: Count = 25
    """The number of operators in the table, which starts with the slowest."""

    # Windows are capped because torch keeps the whole trace in memory.
    _max_turns: float = 50
    _profile: Any = None

    def on_start(self, run: Run) -> None:
        self._turns = Turns(self.schedule)

    def _start_recording(self, run: Run) -> None:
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

    def _stop_recording(self, run: Run, name: str | None) -> None:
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
