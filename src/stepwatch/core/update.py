"""One update: what each rank brings to it, and the collective in which they agree."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from stepwatch.core.counting import Counts
from stepwatch.core.host import Array, Host, Scalar
from stepwatch.core.metrics.pipeline import MetricsPipeline
from stepwatch.core.requests import REQUESTS, Requests


@dataclass(slots=True)
class Update:
    """The step in progress, or between steps the one just completed. `None` is unknown."""

    micro_batches: int = 0
    """How many have started."""
    data_wait_s: float | None = None
    """How long this rank waited for them."""
    loss: Scalar | None = None
    """The mean over ranks. This and the counts are there from `on_before_update` on."""
    samples: int | None = None
    tokens: int | None = None
    padded_tokens: int | None = None
    """Tokens with the padding."""
    skipped: bool = False
    """Final from `on_step_end` on."""
    duration_s: float = 0.0
    """This rank's time for the step, without evaluation and saving. From `on_step_end` on."""


class Tally:
    """Adds up one rank's micro-batches, and agrees on the totals with the other ranks."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._loss: Array | None = None
        self._counts: list[list[Scalar | Callable[[], list[float]] | None]] = [[], [], []]

    def add_counts(self, counts: Counts) -> None:
        arrays = self._host.arrays
        for column, count in zip(self._counts, counts, strict=True):
            # Started before the forward pass is queued, so waiting for it later idles no device.
            column.append(arrays.fetch([arrays.hold(count)]) if arrays.is_array(count) else count)

    def drop_last_counts(self) -> None:
        for column in self._counts:
            column.pop()

    @property
    def is_empty(self) -> bool:
        return self._loss is None and not self._counts[0]

    def add_loss(self, loss: Array) -> None:
        held = self._host.arrays.hold(loss)
        self._loss = held if self._loss is None else self._loss + held

    def settle_alone(self, update: Update, loss_divisor: int) -> None:
        update.samples, update.tokens, update.padded_tokens = self._local_counts()
        if self._loss is not None:
            update.loss = self._loss[0] if loss_divisor == 1 else self._loss[0] / loss_divisor

    def settle_with_ranks(
        self,
        update: Update,
        loss_divisor: int,
        *,
        elapsed_s: float,
        requests: Requests,
        metrics: MetricsPipeline,
        shards: Array | None,
    ) -> float:
        """The step's one collective. Returns rank 0's `elapsed_s`."""
        ranks = self._host.ranks
        counts = self._local_counts()
        cargo = metrics.cargo
        numbers = [
            *requests.votes(),
            *(float(count or 0) for count in counts),
            *(float(count is None) for count in counts),
            0.0 if ranks.rank else elapsed_s,
            float(self._loss is not None),
            *cargo,
        ]
        held = [] if shards is None else [shards]
        if self._loss is None:
            numbers.append(0.0)
        else:
            held.insert(0, self._loss / loss_divisor)

        sums = iter(ranks.sum(numbers, held))
        requests.settle(list(islice(sums, len(REQUESTS))))
        totals, unknown = list(islice(sums, len(counts))), list(islice(sums, len(counts)))
        replicas = ranks.world_size // ranks.data_parallel_size
        update.samples, update.tokens, update.padded_tokens = (
            None if missing else round(total / replicas)
            for total, missing in zip(totals, unknown, strict=True)
        )
        elapsed_s, losses = next(sums), next(sums)
        metrics.receive(list(islice(sums, len(cargo))))
        loss_sum = next(sums)
        update.loss = loss_sum / losses if losses else None
        if shards is not None and self._host.statistics:
            self._host.statistics.combine(list(sums))
        return elapsed_s

    def _local_counts(self) -> list[int | None]:
        return [
            None
            if not column or any(count is None for count in column)
            else sum(int(count()[0] if callable(count) else count or 0) for count in column)
            for column in self._counts
        ]
