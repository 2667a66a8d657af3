"""The one collective of a step, in which the ranks share their loss, counts, norm and requests."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepwatch.api.arrays import Array, Scalar
from stepwatch.api.host import Host
from stepwatch.api.optimization import Statistics
from stepwatch.api.update import Counts, Update, Vitals, is_nonfinite
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.requests import Requests

_NO_NORM = -1.0
_PLAIN = (int, float, type(None))


class Packet(NamedTuple):
    """What is summed over the ranks. The fields from `counts` on may be on the device."""

    votes: Sequence[float]
    counts_unknown: Sequence[float]
    elapsed_s: Sequence[float]
    """Only rank 0 adds its time."""
    has_loss: Sequence[float]
    metrics: Sequence[float]
    """The next round of the reduction of earlier steps' metrics."""
    counts: Sequence[Scalar]
    loss: Sequence[Scalar]
    shard_norms: Sequence[float] | Array


class RankVitals(NamedTuple):
    """The values that each rank sends in its own slot, so that all ranks see them unsummed."""

    has_loss: Scalar
    loss: Scalar
    grad_norm: Scalar
    held_back: Scalar


_OF_EACH_RANK = {
    name: slice(place, None, len(RankVitals._fields))
    for place, name in enumerate(RankVitals._fields)
}
"""Where each field is, in a list of all ranks' `RankVitals`."""
_ON_THE_CPU = slice(Packet._fields.index("counts"))


class Results(NamedTuple):
    """A step's numbers on their way to the CPU.

    Attributes:
        on_device: Tensors in which all is finite if every rank's loss and gradients are.
        counts: Waits, and returns the samples, tokens and padded tokens. It changes nothing.
        receive: Waits, fills in the step's `Update`, and returns rank 0's elapsed time. All ranks
            must call it, once.
    """

    on_device: Sequence[Array]
    counts: Callable[[], Sequence[int | None]]
    receive: Callable[[Statistics | None], float]


class StepSync:
    """Adds up one rank's micro-batches, and combines the totals with those of the other ranks."""

    def __init__(
        self, host: Host, requests: Requests, metrics: MetricsPipeline, *, reads_vitals: bool
    ) -> None:
        self._host = host
        self._requests = requests
        self._metrics = metrics
        self._reads_vitals = reads_vitals
        self._reads_nothing_else = host.ranks.world_size == 1 and not reads_vitals
        self._hold = host.arrays.hold_scalar if reads_vitals else host.arrays.hold
        self.reset()

    def reset(self) -> None:
        self.unavoidable_s = 0.0
        """The time in `send` that the step would have taken without stepwatch too."""
        self._loss: Any = None
        self._counts: list[list[Scalar | Callable[[], list[float]] | None]] = [[], [], []]

    @property
    def is_empty(self) -> bool:
        return self._loss is None and not self._counts[0]

    def add_counts(self, counts: Counts) -> None:
        arrays = self._host.arrays
        for column, count in zip(self._counts, counts, strict=True):
            if type(count) not in _PLAIN and arrays.is_array(count):
                count = self._hold(count)
                # Copied before the forward pass is queued, so waiting for it idles no device.
                count = arrays.fetch([count]) if self._reads_nothing_else else count
            column.append(count)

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
        held = self._hold(loss)
        self._loss = held if self._loss is None else self._loss + held

    def send(self, update: Update, loss_divisor: int, elapsed_s: float) -> Results:
        """Measure the gradients and start the collective. This waits for no device."""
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
        if self._host.ranks.world_size == 1 and shard_norms is None:
            return self._send_alone(update, own, elapsed_s)
        started = time.perf_counter()
        results = self._send_to_ranks(update, own, shard_norms, elapsed_s)
        self.unavoidable_s += time.perf_counter() - started  # On a CPU, it waits for slower ranks.
        return results

    def _own_vitals(self, *, is_sharded: bool) -> RankVitals:
        statistics, precision = self._host.statistics, self._host.precision
        # The norm of replicated gradients is sent too, in case the ranks' gradients differ.
        norm = statistics.get("grad_norm") if statistics and not is_sharded else None
        held_back = precision.held_back() if precision and precision.scales_loss else 0.0
        return RankVitals(
            has_loss=float(self._loss is not None),
            loss=0.0 if self._loss is None else self._loss,
            grad_norm=self._hold(norm.total) if norm else _NO_NORM,
            held_back=held_back if type(held_back) in _PLAIN else self._hold(held_back),
        )

    def _send_alone(self, update: Update, own: RankVitals | None, elapsed_s: float) -> Results:
        arrays, loss = self._host.arrays, self._loss
        values: list[Any] = [*self._local_counts(), *(own or ())]
        held = {p: e for p, e in enumerate(values) if type(e) not in _PLAIN and arrays.is_array(e)}
        on_device = list(held.values())
        wait = arrays.fetch(on_device) if held else list

        def counts() -> list[int | None]:
            if held:
                for place, number in zip(held, wait(), strict=True):
                    values[place] = number
                held.clear()
            return [None if each is None else int(each) for each in values[:3]]

        def receive(statistics: Statistics | None) -> float:
            update.samples, update.tokens, update.padded_tokens = counts()
            if own is None:
                update.loss = None if loss is None else loss[0]
            else:
                vitals = values[-len(own) :]
                update.loss = None if loss is None else vitals[_OF_EACH_RANK["loss"].start]
                update.vitals = _vitals(update.loss, vitals)
            return elapsed_s

        return Results(on_device, counts, receive)

    def _send_to_ranks(
        self, update: Update, own: RankVitals | None, shard_norms: Array | None, elapsed_s: float
    ) -> Results:
        ranks, local, weight = self._host.ranks, self._local_counts(), self._host.count_weight
        sent = Packet(
            votes=self._requests.votes(),
            counts_unknown=[float(count is None) * weight for count in local],
            elapsed_s=[0.0 if ranks.rank else elapsed_s],
            has_loss=[float(self._loss is not None)],
            metrics=self._metrics.next_round,
            counts=[0.0 if count is None else count * weight for count in local],
            loss=[0.0 if self._loss is None else self._loss],
            shard_norms=[] if shard_norms is None else shard_norms,
        )
        on_the_cpu: Sequence[Any] = sent[_ON_THE_CPU]
        numbers = [number for field in on_the_cpu for number in field]
        held = [*sent.counts, *sent.loss, *([] if shard_norms is None else [shard_norms])]
        total, wait = ranks.start_sum(numbers, held, own or ())

        arrived: tuple[Packet, list[float]] | None = None

        def unpacked() -> tuple[Packet, list[float]]:
            nonlocal arrived
            if arrived is None:
                received, fields, start = wait(), [], 0
                for field in sent:
                    fields.append(received[start : (start := start + len(field))])
                arrived = Packet(*fields), received[start:]
            return arrived

        def counts() -> list[int | None]:
            sums, replicas = unpacked()[0], ranks.world_size // ranks.data_parallel_size
            pairs = zip(sums.counts, sums.counts_unknown, strict=True)
            return [None if is_unknown else round(n / replicas) for n, is_unknown in pairs]

        def receive(statistics: Statistics | None) -> float:
            sums, by_rank = unpacked()
            self._requests.receive_votes(sums.votes)
            self._metrics.receive(list(sums.metrics))
            update.samples, update.tokens, update.padded_tokens = counts()
            update.loss = sums.loss[0] / sums.has_loss[0] if sums.has_loss[0] else None
            if shard_norms is not None and statistics:
                statistics.combine(sums.shard_norms)
                if own and (norm := statistics.get("grad_norm")):
                    by_rank[_OF_EACH_RANK["grad_norm"]] = [float(norm.total)] * ranks.world_size
            if own:
                update.vitals = _vitals(update.loss, by_rank)
            return sums.elapsed_s[0]

        return Results([total[len(numbers) :]], counts, receive)

    def _local_counts(self) -> list[Scalar | None]:
        totals: list[Scalar | None] = []
        for column in self._counts:
            total: Scalar | None = 0 if column else None
            for count in column:
                if count is None or total is None:
                    total = None
                else:
                    total = total + (count()[0] if callable(count) else count)
            totals.append(total)
        return totals


def _vitals(loss: float | None, by_rank: Sequence[float]) -> Vitals:
    """`by_rank` is each rank's `RankVitals`. Unless one is odd, there is no loop over the ranks."""
    has_loss, losses = by_rank[_OF_EACH_RANK["has_loss"]], by_rank[_OF_EACH_RANK["loss"]]
    norms, held_back = by_rank[_OF_EACH_RANK["grad_norm"]], by_rank[_OF_EACH_RANK["held_back"]]
    known_losses: Sequence[float | None] = losses
    known_norms: Sequence[float | None] = norms
    if not all(has_loss):
        known_losses = [each if has else None for each, has in zip(losses, has_loss, strict=True)]
    if _NO_NORM in norms:
        known_norms = [None if each == _NO_NORM else each for each in norms]
    worst = max(norms)
    if not math.isfinite(sum(norms)):
        worst = next(filter(is_nonfinite, norms), worst)
    grad_norm = None if worst == _NO_NORM else worst
    return Vitals(loss, grad_norm, tuple(known_losses), tuple(known_norms), tuple(held_back))
