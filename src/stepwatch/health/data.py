"""The checks on which batches arrive."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from stepwatch.api import advice
from stepwatch.api.probe import Probe
from stepwatch.api.run import Run
from stepwatch.health.check import (
    FIRST_STEPS,
    PASSED,
    STEPS_BEFORE_LOOK,
    Check,
    fault,
    is_rare_look,
    steps_until_look,
    unchecked,
)
from stepwatch.utils.messages import some

_MIN_BATCHES, _MAX_BATCHES, _MAX_REMEMBERED = 8, 64, 4096


class _BatchCheck(Check):
    """Collects the checksums of the first batches, and of a few before each look."""

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._pending: list[tuple[int, Any]] = []

    def batch_starts(self, count: int, batch: Any) -> None:
        is_due = len(self._pending) < _MAX_BATCHES and _is_compared(count)
        if is_due and (checksum := self.probe.batch_checksum(batch)) is not None:
            self._pending.append((self.run.clock.epoch, checksum))

    def take(self) -> list[tuple[int, float]]:
        """Return the epoch and the checksum of each batch since the last call."""
        arrays, pending, self._pending = self.run.host.arrays, self._pending, []
        held = [arrays.hold(each) for _, each in pending if arrays.is_array(each)]
        read = iter(arrays.fetch(held)() if held else ())
        return [(epoch, next(read) if arrays.is_array(each) else each) for epoch, each in pending]


def _is_compared(count: int) -> bool:
    left = steps_until_look(count)
    return count <= FIRST_STEPS // 2 or (left < STEPS_BEFORE_LOOK and is_rare_look(count + left))


class SameData(_BatchCheck):
    """Compares the ranks' batches. If it cannot see them, it compares their losses."""

    name = "same_data"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._losses: list[float] = []

    def why_impossible(self) -> str | None:
        return "there is one data-parallel rank" if self.run.ranks.data_parallel_size < 2 else None

    def measure(self, count: int) -> None:
        vitals = self.run.update.vitals
        if vitals and _is_compared(count) and (loss := vitals.losses[self.run.rank]) is not None:
            self._losses.append(loss)

    def share(self) -> Any:
        if max(len(self._losses), len(self._pending)) < _MIN_BATCHES:
            return None
        losses, self._losses = self._losses, []
        for what, values in (("batches", [each for _, each in self.take()]), ("losses", losses)):
            # A constant batch is a placeholder, and a constant loss has a check of its own.
            if len({str(each) for each in values}) > 1:
                return [what, len(values), zlib.crc32(repr(values).encode())]
        return None

    def compare(self, by_rank: Mapping[int, Any]) -> None:
        if len(by_rank) < self.run.world_size:
            return
        streams = defaultdict(list)
        for rank, stream in by_rank.items():
            streams[tuple(stream)].append(rank)
        if len(streams) >= self.run.ranks.data_parallel_size:
            self.outcome = PASSED
            return
        (what, count, _), ranks = max(streams.items(), key=lambda each: len(each[1]))
        same = "read the same batches" if what == "batches" else "had exactly the same losses"
        self.outcome = fault(
            f"Ranks {some(ranks, 8)} {same}, {count} times out of {count}, so they only repeat "
            "each other's work. Usually the data is not split by rank, or every rank has the same "
            f"seed. {advice.SPLIT_DATA}, or add the rank to the data's seed.",
            ranks=ranks,
            compared=what,
        )


class RepeatedData(_BatchCheck):
    """Finds batches that come again within an epoch.

    If the epoch's length is unknown, the loop may cycle through its data unannounced. Then only a
    batch that comes twice in a row counts, as it does from workers that share a stream.
    """

    name = "repeated_data"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._epoch = -1
        self._seen: set[float] = set()
        self._has_seen_batch = False

    def look(self, count: int) -> None:
        run = self.run
        if run.health.objective == "reinforcement":
            self.outcome, self._pending = unchecked("reinforcement learning reuses its data"), []
        elif len(self._pending) >= _MIN_BATCHES:
            self._has_seen_batch = True
            self._judge(self.take())
        elif not (self._pending or self._has_seen_batch):
            self.outcome = unchecked("stepwatch sees no batch that it can tell from another")

    def _judge(self, batches: list[tuple[int, float]]) -> None:
        repeats = 0
        if self.run.clock.batches_per_epoch and not self.run.step_starts_after_forward:
            for epoch, checksum in batches:
                if epoch != self._epoch or len(self._seen) > _MAX_REMEMBERED:
                    self._epoch, self._seen = epoch, set()
                repeats += checksum in self._seen
                self._seen.add(checksum)
        elif len({checksum for _, checksum in batches}) > 1:
            repeats = sum(a == b for a, b in itertools.pairwise(batches))
        if not repeats:
            self.outcome = PASSED
        elif repeats >= max(3, len(batches) / 4):
            self.outcome = fault(
                f"{repeats} of {len(batches)} batches had already come in the same epoch. Usually "
                "each loader worker reads all of an `IterableDataset`, the workers share a seed, "
                "or `__getitem__` ignores its index. Split the stream by "
                "`torch.utils.data.get_worker_info()`.",
                repeated_batches=repeats,
                batches=len(batches),
            )
        elif self.outcome.state != "open":
            self.outcome = PASSED
