"""One update: what each rank brings to it, and the collective in which they agree."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from stepwatch.api.health import Vitals, is_nonfinite
from stepwatch.api.host import Array, Host, Scalar
from stepwatch.engine.counting import Counts
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.requests import REQUESTS, Requests

_NO_NORM = -1.0


@dataclass(slots=True)
class Update:
    """The step in progress, or between steps the one just completed. `None` is unknown."""

    micro_batches: int = 0
    """How many have started."""
    data_wait_s: float | None = None
    """How long this rank waited for them."""
    loss: Scalar | None = None
    """The mean over ranks. This and the counts are there from `on_before_update` on."""
    local_loss: Scalar | None = None
    """This rank's own."""
    local_weight: Scalar = 1.0
    """What the host has multiplied this rank's loss by, for its share of all ranks' labels."""
    samples: int | None = None
    tokens: int | None = None
    padded_tokens: int | None = None
    """Tokens with the padding."""
    vitals: Vitals | None = None
    """For guards, if one follows the run's health."""
    skipped: bool = False
    """Final from `on_step_end` on."""
    duration_s: float = 0.0
    """This rank's time for the step, without evaluation and saving. From `on_step_end` on."""

    @property
    def spares_loss_scale(self) -> bool:
        """A skipped NaN loss says nothing about the scale, which would shrink to nothing."""
        return self.skipped and self.vitals is not None and is_nonfinite(self.vitals.loss)


def overflowed(update: Update, host: Host) -> bool:
    """Whether a loss scaler will hold this update back."""
    if not (host.precision and host.precision.scales_loss):
        return False
    if update.vitals:
        return is_nonfinite(update.vitals.grad_norm)
    norm = host.statistics.get("grad_norm") if host.statistics else None
    return norm is not None and is_nonfinite(float(norm.total))


class Tally:
    """Adds up one rank's micro-batches, and agrees on the totals with the other ranks."""

    def __init__(self, host: Host) -> None:
        self.hosts_own_s = 0.0
        """Time in `settle` that the step would have taken without us."""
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

    def settle(
        self,
        update: Update,
        loss_divisor: int,
        *,
        elapsed_s: float,
        requests: Requests,
        metrics: MetricsPipeline,
        wants_vitals: bool,
    ) -> float:
        """Fill in `update`, by the step's one collective. Returns rank 0's `elapsed_s`."""
        statistics, started = self._host.statistics, time.perf_counter()
        shards = statistics.begin() if statistics else None
        if statistics and statistics.pays_for_clipping:
            self.hosts_own_s += time.perf_counter() - started
        if self._loss is not None and loss_divisor != 1:
            self._loss = self._loss / loss_divisor
        update.local_loss = self._loss
        own: list[Scalar] = []
        if wants_vitals:
            # The norm of whole gradients travels too, in case the ranks do not have the same.
            norm = statistics.get("grad_norm") if statistics and shards is None else None
            own = [0.0, 0.0] if self._loss is None else [1.0, self._loss]
            own.append(norm.total if norm else _NO_NORM)
            own.append(self._host.precision.held_back() if self._host.precision else 0.0)
        started = time.perf_counter()
        if self._host.ranks.world_size == 1:
            self._settle_alone(update, own)
        else:
            elapsed_s = self._settle_with_ranks(update, elapsed_s, requests, metrics, shards, own)
        # Mostly a wait for the device and for slower ranks.
        self.hosts_own_s += time.perf_counter() - started
        return elapsed_s

    def _settle_alone(self, update: Update, own: list[Scalar]) -> None:
        update.samples, update.tokens, update.padded_tokens = self._local_counts()
        if not own:
            update.loss = None if self._loss is None else self._loss[0]
            return
        arrays = self._host.arrays
        held = [
            each if each is self._loss else arrays.hold(each)
            for each in own
            if type(each) is not float
        ]
        read = iter(arrays.fetch(held)() if held else ())  # The step's one host read.
        own = [each if type(each) is float else next(read) for each in own]
        update.loss = own[1] if own[0] else None
        update.vitals = _vitals(update.loss, own)

    def _settle_with_ranks(
        self,
        update: Update,
        elapsed_s: float,
        requests: Requests,
        metrics: MetricsPipeline,
        shards: Array | None,
        own: list[Scalar],
    ) -> float:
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
            held.insert(0, self._loss)

        results = ranks.sum(numbers, held, own)
        shared = len(results) - len(own) * ranks.world_size
        sums, by_rank = iter(results[:shared]), results[shared:]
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
        statistics = self._host.statistics
        if shards is not None and statistics:
            statistics.combine(list(sums))
            if own and (found := statistics.get("grad_norm")):
                by_rank[2::4] = [float(found.total)] * ranks.world_size
        if own:
            update.vitals = _vitals(update.loss, by_rank)
        return elapsed_s

    def _local_counts(self) -> list[int | None]:
        return [
            None
            if not column or any(count is None for count in column)
            else sum(int(count()[0] if callable(count) else count or 0) for count in column)
            for column in self._counts
        ]


def _vitals(loss: float | None, by_rank: list[float]) -> Vitals:
    """Each rank gave whether it has a loss, that loss, its norm, and what its scaler holds back."""
    losses = (each if has else None for has, each in zip(by_rank[::4], by_rank[1::4], strict=True))
    norms = tuple(None if each == _NO_NORM else each for each in by_rank[2::4])
    known = [each for each in norms if each is not None]
    worst = next(filter(is_nonfinite, known), max(known, default=None))
    return Vitals(loss, worst, tuple(losses), norms, tuple(by_rank[3::4]))
