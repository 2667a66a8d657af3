"""Turns logged values into rows that are the same on every rank."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import get_args

from stepwatch.api.arrays import Array, Arrays, Scalar
from stepwatch.api.metrics import Reduce
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Row
from stepwatch.engine.reduction import LocalRow, PendingReduction, Reducer
from stepwatch.utils.errors import ConfigError, describe, unknown
from stepwatch.utils.messages import warn

_REDUCTIONS = get_args(Reduce)
_NUMBERS = (float, int, bool)
_RESERVED = ("step", "time")


class MetricsBuffer:
    """Collects logged values by step, and moves whole steps to the CPU with one copy."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._open: dict[int, LocalRow] = {}
        self._copies: list[tuple[list[LocalRow], Callable[[], list[float]]]] = []
        self.reductions: dict[str, Reduce] = {}
        self.local_keys: set[str] = set()
        self.vector_groups: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        """The latest names and keys of each group that has one key per parameter."""

    def record(self, step: int, metrics: Mapping[str, Scalar], reduce: Reduce) -> None:
        row = self._open.get(step) or self._row(step)
        for key, value in metrics.items():
            if self.reductions.get(key) != reduce:
                self._declare(key, reduce)
            if type(value) in _NUMBERS:
                row.values[key] = float(value)
            elif self._arrays.is_array(value):
                row.held[key,] = self._hold(key, value, 1)
                continue
            else:
                row.values[key] = _as_float(key, value)
            if row.held:
                row.held.pop((key,), None)

    def record_each(
        self, step: int, group: str, names: tuple[str, ...], values: Array, reduce: Reduce
    ) -> None:
        """Record a vector as `<group>/<name>`."""
        keys = self._keys_of(group, names)
        if reduce != "none":
            for key in keys:
                self._declare(key, reduce)
        self._row(step).held[keys] = self._hold(keys[0], values, len(keys))

    def partial_keys(self) -> list[str]:
        """Return the keys for which one rank's value is only a part of the reduced value."""
        return [key for key, how in self.reductions.items() if how in ("sum", "norm")]

    def start_copy(self, through_step: int) -> None:
        rows = [self._open.pop(step) for step in sorted(self._open) if step <= through_step]
        held = [array for row in rows for array in row.held.values()]
        try:
            self._copies.append((rows, self._arrays.fetch(held) if held else list))
        except RuntimeError as error:
            self._copies.append((_without_tensors(rows, error), list))

    def collect(self) -> list[LocalRow]:
        """Wait for the copies that were started, and return their rows as plain numbers."""
        collected = []
        while self._copies:
            rows, wait = self._copies.pop(0)
            try:
                numbers = iter(wait())
            except RuntimeError as error:
                rows, numbers = _without_tensors(rows, error), iter(())
            for row in rows:
                for keys in row.held:
                    row.values.update(zip(keys, numbers, strict=False))
                row.held.clear()
            collected += rows
        return collected

    def _row(self, step: int) -> LocalRow:
        row = self._open.get(step)
        if row is None:
            row = self._open[step] = LocalRow(step, time.time())
        return row

    def _keys_of(self, group: str, names: tuple[str, ...]) -> tuple[str, ...]:
        known_names, keys = self.vector_groups.get(group, ((), ()))
        if names is not known_names and names != known_names:
            keys = tuple(f"{group}/{name}" for name in names)
            self.vector_groups[group] = names, keys
        return keys

    def _declare(self, key: str, reduce: Reduce) -> None:
        _check(key, reduce)
        self.reductions[key] = reduce
        if reduce == "local":
            self.local_keys.add(key)
        else:
            self.local_keys.discard(key)

    def _hold(self, key: str, value: Array, size: int) -> Array:
        held = self._arrays.hold(value)
        if held.shape[0] != size:
            wanted = "one number" if size == 1 else f"{size} numbers"
            raise ConfigError(f"metric {key!r} must be {wanted}, got shape {tuple(value.shape)}")
        return held


def as_numbers(metrics: Mapping[str, Scalar], reduce: Reduce) -> dict[str, float]:
    """Validate metrics and convert them to floats immediately, for use outside a run."""
    for key in metrics:
        _check(key, reduce)
    return {key: _as_float(key, value) for key, value in metrics.items()}


def _check(key: str, reduce: Reduce) -> None:
    if not isinstance(key, str) or not key:
        raise ConfigError(f"a metric's key must be text, got {key!r}")
    if key in _RESERVED:
        raise ConfigError(f"{key!r} is a column of every row; log it as 'train/{key}'")
    if reduce not in _REDUCTIONS:
        raise ConfigError(unknown("reduction", reduce, _REDUCTIONS))


def _as_float(key: str, value: Scalar) -> float:
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise ConfigError(f"metric {key!r} must be one number, got {value!r}")


def _without_tensors(rows: Sequence[LocalRow], error: RuntimeError) -> list[LocalRow]:
    """Drop the values on a device that has failed, and keep those that are on the CPU."""
    warn(f"metrics that were still on the device are lost ({describe(error)})")
    for row in rows:
        row.held.clear()
    return list(rows)


# A reduction takes up to two steps, so with this interval no two overlap.
FLUSH_STEPS = 5


class MetricsPipeline:
    """Every `FLUSH_STEPS` steps, copies the metrics to the CPU, reduces them and returns rows.

    The copy runs during the next step, and the reduction inside the following steps' collectives.
    """

    def __init__(self, arrays: Arrays, ranks: Ranks, first_step: int) -> None:
        self.buffer = MetricsBuffer(arrays)
        self.relay: Callable[[Row], None] | None = None
        """Gets this rank's unreduced values as soon as they are on the CPU."""
        self._ranks = ranks
        self._reducer = Reducer(ranks, self.buffer.reductions)
        self._on_cpu: dict[int, LocalRow] = {}
        self._reduced_through = first_step
        self._reducing: list[LocalRow] = []
        self._reduction: PendingReduction | None = None
        self._has_stopped = False

    def start_step(self, step: int) -> None:
        if self._is_flush(step):
            self.buffer.start_copy(step - 1)

    @property
    def next_round(self) -> list[float]:
        """The numbers that the step's collective should sum for the reduction in progress."""
        return (self._reduction and self._reduction.next_round) or []

    def receive(self, sums: list[float]) -> None:
        if self._reduction and self._reduction.next_round is not None:
            self._reduction.receive(sums)

    def end_step(self, step: int) -> list[Row]:
        """Return the rows that are ready to be delivered."""
        if self._has_stopped:
            return []
        rows = (
            self._finish_reduction()
            if self._reduction and self._reduction.next_round is None
            else []
        )
        if self._is_flush(step):
            self._collect()
            rows += self._begin_reduction(step - 1)
        return rows

    def stop_reducing(self) -> None:
        """Leave all further rows to `drain_unreduced`."""
        self._reduction, self._has_stopped = None, True

    def land(self, through_step: int) -> None:
        """Copy this rank's values to the CPU now, without a collective."""
        self.buffer.start_copy(through_step)
        self._collect()

    def drain(self, through_step: int) -> list[Row]:
        """Return all rows up to a step, reduced. All ranks must call it."""
        self.land(through_step)
        rows = self._finish_reduction()
        return rows + self._begin_reduction(through_step) + self._finish_reduction()

    def drain_unreduced(self, through_step: int) -> list[Row]:
        """Return all rows without a collective, for when the other ranks may have died."""
        self.land(through_step)
        rows = [*self._reducing, *self._on_cpu.values()]
        self._reduction, self._reducing, self._on_cpu = None, [], {}
        if self._ranks.world_size > 1:
            for key in self.buffer.partial_keys():
                for row in rows:
                    row.values.pop(key, None)
        return _unreduced(rows)

    @staticmethod
    def _is_flush(step: int) -> bool:
        return step > 1 and step % FLUSH_STEPS == 1

    def _collect(self) -> None:
        for row in self.buffer.collect():
            if self.relay:
                self.relay(Row(row.step, row.time, dict(row.values)))
            earlier = self._on_cpu.setdefault(row.step, row)
            if earlier is not row:
                earlier.values.update(row.values)

    def _begin_reduction(self, through_step: int) -> list[Row]:
        # Include the last reduced step again, since more may have been logged for it.
        steps = range(self._reduced_through, through_step + 1)
        now = time.time()
        rows = [self._on_cpu.pop(step, LocalRow(step, now)) for step in steps]
        self._reduced_through = max(self._reduced_through, through_step)
        if self._ranks.world_size == 1:
            return _unreduced(rows)
        self._reducing, self._reduction = rows, PendingReduction(self._reducer.reduce(rows))
        return []

    def _finish_reduction(self) -> list[Row]:
        if self._reduction is None:
            return []
        rows = self._reduction.finish(self._ranks)
        self._reduction, self._reducing = None, []
        return [row for row in rows if row.metrics]


def _unreduced(rows: Iterable[LocalRow]) -> list[Row]:
    return [Row(row.step, row.time, row.values) for row in rows if row.values]
