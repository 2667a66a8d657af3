"""The one collective of a step, in which the ranks share their loss, counts, norm and requests."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from stepwatch.api.host import Array, Host, Scalar
from stepwatch.api.update import Counts, Update, Vitals, is_nonfinite
from stepwatch.engine.collectives import SlowGathers
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.requests import Requests

_NO_NORM = -1.0


class Packet(NamedTuple):
    """What is summed over the ranks. Arrays must follow all lists, as `Ranks.sum` orders them."""

    votes: list[float]
    counts: list[float]
    counts_unknown: list[float]
    elapsed_s: list[float]
    """Only rank 0 adds its time."""
    has_loss: list[float]
    metrics: list[float]
    """The next round of the reduction of earlier steps' metrics."""
    gathers: list[float]
    """The next round of the callbacks' `start_gather`."""
    loss: list[float] | Array
    shard_norms: list[float] | Array


class RankVitals(NamedTuple):
    """The values that each rank sends in its own slot, so that all ranks see them unsummed."""

    has_loss: Scalar
    loss: Scalar
    grad_norm: Scalar
    held_back: Scalar


class StepSync:
    """Adds up one rank's micro-batches, and combines the totals with those of the other ranks."""

    def __init__(
        self,
        host: Host,
        requests: Requests,
        metrics: MetricsPipeline,
        gathers: SlowGathers,
        *,
        reads_vitals: bool,
    ) -> None:
        self._host = host
        self._requests = requests
        self._metrics = metrics
        self._gathers = gathers
        self._reads_vitals = reads_vitals
        self.reset()

    def reset(self) -> None:
        self.unavoidable_s = 0.0
        """The time in `sync` that the step would have taken without stepwatch too."""
        self._loss: Array | None = None
        self._counts: list[list[Scalar | Callable[[], list[float]] | None]] = [[], [], []]

    @property
    def is_empty(self) -> bool:
        return self._loss is None and not self._counts[0]

    def add_counts(self, counts: Counts) -> None:
        arrays = self._host.arrays
        for column, count in zip(self._counts, counts, strict=True):
            # The copy starts before the forward pass is queued, so waiting for it idles no device.
            column.append(arrays.fetch([arrays.hold(count)]) if arrays.is_array(count) else count)

    def fill_last_counts(self, counts: Counts) -> None:
        self.add_counts(counts)
        for column in self._counts:
            column.pop(-2 if column[-2] is None else -1)

    def drop_last_counts(self) -> None:
        for column in self._counts:
            column.pop()

    def forget_loss(self) -> None:
        self._loss = None

    def add_loss(self, loss: Array) -> None:
        held = self._host.arrays.hold(loss)
        self._loss = held if self._loss is None else self._loss + held

    def sync(self, update: Update, loss_divisor: int, elapsed_s: float) -> float:
        """Measure the gradients and fill in `update`. Returns rank 0's `elapsed_s`."""
        statistics, started = self._host.statistics, time.perf_counter()
        self.unavoidable_s = 0.0
        shard_norms = statistics.begin() if statistics else None
        if statistics and statistics.pays_for_clipping:
            self.unavoidable_s += time.perf_counter() - started
        if self._loss is not None:
            if loss_divisor != 1:
                self._loss = self._loss / loss_divisor
            update.local_loss = self._loss
        own = self._own_vitals(is_sharded=shard_norms is not None) if self._reads_vitals else None
        started = time.perf_counter()
        if self._host.ranks.world_size == 1:
            self._sync_alone(update, own)
        else:
            elapsed_s = self._sync_ranks(update, own, shard_norms, elapsed_s)
        # This is mostly a wait for the device and for slower ranks.
        self.unavoidable_s += time.perf_counter() - started
        return elapsed_s

    def _own_vitals(self, *, is_sharded: bool) -> RankVitals:
        statistics, precision = self._host.statistics, self._host.precision
        # The norm of replicated gradients is sent too, in case the ranks' gradients differ.
        norm = statistics.get("grad_norm") if statistics and not is_sharded else None
        return RankVitals(
            has_loss=float(self._loss is not None),
            loss=0.0 if self._loss is None else self._loss,
            grad_norm=norm.total if norm else _NO_NORM,
            held_back=precision.held_back() if precision else 0.0,
        )

    def _sync_alone(self, update: Update, own: RankVitals | None) -> None:
        update.samples, update.tokens, update.padded_tokens = self._local_counts()
        if own is None:
            update.loss = None if self._loss is None else self._loss[0]
            return
        arrays = self._host.arrays
        held = [
            each if each is self._loss else arrays.hold(each)
            for each in own
            if type(each) is not float
        ]
        read = iter(arrays.fetch(held)() if held else ())  # The step's one wait for the device.
        own = RankVitals(*[each if type(each) is float else next(read) for each in own])
        update.loss = own.loss if own.has_loss else None
        update.vitals = _vitals(update.loss, [own])

    def _sync_ranks(
        self, update: Update, own: RankVitals | None, shard_norms: Array | None, elapsed_s: float
    ) -> float:
        ranks, statistics, counts = self._host.ranks, self._host.statistics, self._local_counts()
        weight = self._host.count_weight
        sent = Packet(
            votes=self._requests.votes(),
            counts=[float(count or 0) * weight for count in counts],
            counts_unknown=[float(count is None) * weight for count in counts],
            elapsed_s=[0.0 if ranks.rank else elapsed_s],
            has_loss=[float(self._loss is not None)],
            metrics=self._metrics.next_round,
            gathers=self._gathers.next_round,
            loss=[0.0] if self._loss is None else self._loss,
            shard_norms=[] if shard_norms is None else shard_norms,
        )
        numbers = [number for field in sent if isinstance(field, list) for number in field]
        arrays = [field for field in sent if not isinstance(field, list)]
        received = iter(ranks.sum(numbers, arrays, own or ()))
        sums = Packet(*[list(islice(received, len(field))) for field in sent])

        self._requests.receive_votes(sums.votes)
        self._metrics.receive(sums.metrics)
        self._gathers.receive(sums.gathers)
        replicas = ranks.world_size // ranks.data_parallel_size
        update.samples, update.tokens, update.padded_tokens = (
            None if is_unknown else round(total / replicas)
            for total, is_unknown in zip(sums.counts, sums.counts_unknown, strict=True)
        )
        update.loss = sums.loss[0] / sums.has_loss[0] if sums.has_loss[0] else None
        norm = None
        if shard_norms is not None and statistics:
            statistics.combine(sums.shard_norms)
            norm = statistics.get("grad_norm")
        if own:
            by_rank = [RankVitals(*islice(received, len(own))) for _ in range(ranks.world_size)]
            if norm:
                total = float(norm.total)
                by_rank = [each._replace(grad_norm=total) for each in by_rank]
            update.vitals = _vitals(update.loss, by_rank)
        return sums.elapsed_s[0]

    def _local_counts(self) -> list[int | None]:
        totals: list[int | None] = []
        for column in self._counts:
            total: int | None = 0 if column else None
            for count in column:
                if count is None or total is None:
                    total = None
                else:
                    total += int(count()[0] if callable(count) else count)
            totals.append(total)
        return totals


def _vitals(loss: float | None, by_rank: Sequence[RankVitals]) -> Vitals:
    norms = tuple([None if each.grad_norm == _NO_NORM else each.grad_norm for each in by_rank])
    known = [each for each in norms if each is not None]
    return Vitals(
        loss=loss,
        grad_norm=next(filter(is_nonfinite, known), max(known, default=None)),
        losses=tuple([each.loss if each.has_loss else None for each in by_rank]),
        grad_norms=norms,
        held_back=tuple([each.held_back for each in by_rank]),
    )
