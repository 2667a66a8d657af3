"""The check on memory that keeps growing."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stepwatch.api.health import Outcome
from stepwatch.api.probe import Probe
from stepwatch.api.run import Run
from stepwatch.health.check import PASSED, Check, fault
from stepwatch.utils.process_memory import ProcessMemory

_FIRST_STEP, _FIRST_STRIDE = 8, 2
_MIN_SAMPLES, _MAX_SAMPLES, _PARTS = 24, 96, 6
_MIN_BYTES, _MIN_SHARE = 50e6, 0.05
_LONG_STEPS = 1000
_CGROUP_FILES = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
]


class _Growth(NamedTuple):
    since: int
    first: float
    last: float
    per_step: float


class MemoryGrowth(Check):
    """Finds memory whose floor rises in every part of a stretch of steps.

    A cache does that too while it fills. So within the first epoch, growth counts only if memory
    would run out before that epoch ends, or if it lasts until the run's end.
    """

    name = "memory_growth"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._process = ProcessMemory()
        self._samples: list[tuple[int, float, float]] = []
        """The step, and the bytes of the process and of the device."""
        self._stride = _FIRST_STRIDE
        self._first_epoch = run.clock.epoch + bool(run.clock.batch_in_epoch)
        self._filled_at: int | None = None
        self._ranks_on_node = 1
        self._found: tuple[int, float] | None = None

    def measure(self, count: int) -> None:
        if count % self._stride or count < _FIRST_STEP:
            return
        run, (resident, shared) = self.run, self._process.read()
        if self._filled_at is None and run.clock.epoch > self._first_epoch:
            self._filled_at = run.step
        # Pages of mapped files, as of a data set, are given back when memory is needed.
        own = resident - shared
        self._samples.append((run.step, own, run.host.device.memory().get("allocated_bytes", 0)))
        if len(self._samples) == _MAX_SAMPLES:
            self._samples, self._stride = self._samples[1::2], 2 * self._stride
        if len(self._samples) % 8 == 0:
            self._judge(is_final=False)

    def finish(self, count: int) -> None:
        self._judge(is_final=True)

    def close(self) -> None:
        self._process.close()

    def share(self) -> Any:
        return self.run.local_rank

    def compare(self, by_rank: Mapping[int, Any]) -> None:
        self._ranks_on_node = max(by_rank.values(), default=0) + 1

    def _judge(self, *, is_final: bool) -> None:
        samples = self._samples
        if len(samples) < _MIN_SAMPLES:
            return
        free: dict[str, Callable[[], float | None]] = {
            "Process": lambda: _free_bytes() / self._ranks_on_node,
            "Device": self.run.host.device.free_bytes,
        }
        for column, (kind, free_bytes) in enumerate(free.items(), start=1):
            for length in (len(samples), len(samples) // 2, len(samples) // 4):
                stretch = [(each[0], each[column]) for each in samples[-length:]]
                growth = _steady_growth(stretch) if length >= _MIN_SAMPLES else None
                if growth and (outcome := self._accuse(kind, growth, free_bytes(), is_final)):
                    self.outcome, self._found = outcome, (column, growth.per_step)
                    return
        if self._found:
            (column, per_step), first, last = self._found, samples[-_MIN_SAMPLES], samples[-1]
            if last[column] - first[column] > 0.1 * per_step * (last[0] - first[0]):
                return
        self.outcome, self._found = PASSED, None

    def _accuse(
        self, kind: str, growth: _Growth, free: float | None, is_final: bool
    ) -> Outcome | None:
        clock, step = self.run.clock, self.run.step
        steps_left = math.inf if free is None else free / growth.per_step
        horizon = clock.steps_left or _LONG_STEPS
        if clock.batches_per_epoch:
            batches_left = clock.batches_per_epoch - clock.batch_in_epoch
            horizon = min(horizon, batches_left / max(self.run.update.micro_batches, 1))
        is_after_first_epoch = self._filled_at is not None and growth.since >= self._filled_at
        is_long = not clock.batches_per_epoch and step - growth.since >= _LONG_STEPS
        if not (is_final or is_after_first_epoch or is_long or steps_left < horizon):
            return None
        runs_out = None if free is None else step + int(steps_left)
        outlook = "" if runs_out is None else f", and would run out near step {runs_out:,}"
        return fault(
            f"{kind} memory has grown from {growth.first / 1e6:,.0f} to {growth.last / 1e6:,.0f} MB"
            f" since step {growth.since:,}{outlook}. Usually the loop keeps a tensor of every "
            "step, with its graph. Keep `loss.item()` instead, and look for lists that only grow.",
            memory=kind.lower(),
            bytes_per_step=growth.per_step,
            runs_out_at_step=runs_out,
        )


def _steady_growth(stretch: list[tuple[int, float]]) -> _Growth | None:
    size = len(stretch) // _PARTS
    stretch = stretch[-size * _PARTS :]
    parts = [stretch[start : start + size] for start in range(0, len(stretch), size)]
    floors = [min(value for _, value in part) for part in parts]
    total = floors[-1] - floors[0]
    rises = [after - before for before, after in itertools.pairwise(floors)]
    if total < max(_MIN_BYTES, _MIN_SHARE * floors[0]) or min(rises) < 0.3 * total / len(rises):
        return None
    per_step = total / (parts[-1][0][0] - parts[0][0][0])
    if stretch[-1][1] - floors[-1] < 0.3 * per_step * (parts[-1][-1][0] - parts[-1][0][0]):
        return None  # It has just stopped.
    return _Growth(stretch[0][0], floors[0], stretch[-1][1], per_step)


def _free_bytes() -> float:
    """A container is killed at its own limit, however much the machine has."""
    free = psutil.virtual_memory().available
    for limit, statistics, key in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            used = dict(map(str.split, Path(statistics).read_text().splitlines()))[key]
            free = min(free, int(Path(limit).read_text()) - int(used))
    return max(free, 0)
