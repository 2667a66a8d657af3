"""Prints metrics in the format of MindFormers' log."""

import contextlib
import math
import sys
from collections.abc import Collection

from stepwatch.api.records import Row
from stepwatch.api.run import Run

_REMEMBERED_STEPS = 16


class LogLines:
    """Prints one line per metric. Ranks other than 0 print only their local metrics."""

    def __init__(
        self,
        run: Run,
        groups: Collection[str],
        *,
        epochs: int | None,
        steps_per_epoch: int | None,
        initial_epoch: int,
        initial_step: int,
    ) -> None:
        self._groups = groups
        self._rank = f"[rank {run.rank}] " * (run.world_size > 1)
        self._epochs = epochs
        self._steps_per_epoch = steps_per_epoch
        self._initial = initial_epoch, initial_step
        self._first_step = run.clock.step
        self._accumulation = 1
        self._positions: dict[int, str] = {}

    def record_position(self, run: Run) -> None:
        """Remember this step's epoch and step number, because its metrics arrive later."""
        self._accumulation = max(self._accumulation, run.update.micro_batches)
        self._positions[run.step] = self._position(run)
        self._positions.pop(run.step - _REMEMBERED_STEPS, None)

    def print(self, row: Row) -> None:
        position = self._positions.get(row.step)
        lines = [
            f"{self._rank}{position} {key}: {_number(value)}\n"
            for key, value in row.metrics.items()
            if position and key.partition("/")[0] in self._groups
        ]
        if lines:
            with contextlib.suppress(OSError, ValueError):  # The run folder still has the values.
                sys.stdout.write("".join(lines))
                sys.stdout.flush()

    def _position(self, run: Run) -> str:
        clock, (initial_epoch, initial_step) = run.clock, self._initial
        length = self._steps_per_epoch or math.ceil(
            (clock.batches_per_epoch or 0) / self._accumulation
        )
        offset = initial_step or initial_epoch * length
        done = run.step - 1 + (offset - self._first_step if offset else 0)
        epoch, step = divmod(done, length) if length else (clock.epoch, done)
        epochs = self._epochs or clock.total_epochs
        if not epochs and length and clock.total_steps:
            epochs = math.ceil(clock.total_steps / length)
        return f"Epoch:[{epoch + 1:3d}/{epochs or '?':>3}], step:[{step + 1:5d}/{length or '?':>5}]"


def _number(value: float) -> str:
    """Format with four decimals, in scientific notation if the value is small."""
    return f"{value:.4e}" if 0 < abs(value) < 0.01 else f"{value:.4f}"
