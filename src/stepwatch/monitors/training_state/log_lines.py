"""MindFormers' log line."""

import contextlib
import math
import sys
from collections.abc import Collection

from stepwatch.api.records import Row
from stepwatch.api.run import Run

_REMEMBERED_STEPS = 16


class LogLines:
    """Rank 0 prints all, and the other ranks what is local to them."""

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
        self._places: dict[int, str] = {}

    def note(self, run: Run) -> None:
        """Where the step stands, for when its values arrive."""
        self._accumulation = max(self._accumulation, run.update.micro_batches)
        self._places[run.step] = self._place(run)
        self._places.pop(run.step - _REMEMBERED_STEPS, None)

    def print(self, row: Row) -> None:
        place = self._places.get(row.step)
        lines = [
            f"{self._rank}{place} {key}: {_number(value)}\n"
            for key, value in row.metrics.items()
            if place and key.partition("/")[0] in self._groups
        ]
        if lines:
            with contextlib.suppress(OSError, ValueError):  # The run folder has them.
                sys.stdout.write("".join(lines))
                sys.stdout.flush()

    def _place(self, run: Run) -> str:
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
    """Four decimals, unless they would hide the value."""
    return f"{value:.4e}" if 0 < abs(value) < 0.01 else f"{value:.4f}"
