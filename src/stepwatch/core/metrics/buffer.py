"""Keeps logged values as tensors until a flush."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from stepwatch.core.errors import ConfigError, describe, unknown
from stepwatch.core.host import Array, Arrays, Scalar
from stepwatch.core.notices import warn

Reduce: TypeAlias = Literal["mean", "sum", "max", "norm", "none", "local"]
"""How ranks' values become one: `norm` is the root of the sum of their squares.

`none` is for a value that is already the same on all, and a `local` one stays with its rank.
"""

_REDUCTIONS = get_args(Reduce)
_NUMBERS = (float, int, bool)
_RESERVED = ("step", "time")


@dataclass
class LocalRow:
    """What one rank logged for one step."""

    step: int
    time: float
    values: dict[str, float] = field(default_factory=dict)
    held: dict[tuple[str, ...], Array] = field(default_factory=dict)


class MetricsBuffer:
    """Collects values by step, and moves whole steps to the host with one copy."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._open: dict[int, LocalRow] = {}
        self._copies: list[tuple[list[LocalRow], Callable[[], list[float]]]] = []
        self.reductions: dict[str, Reduce] = {}
        self.local_keys: set[str] = set()
        self.vector_groups: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        """The groups that have a key for each parameter, with their latest names and keys."""

    def record(self, step: int, metrics: Mapping[str, Scalar], reduce: Reduce) -> None:
        row = self._row(step)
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
        """Those of which one rank's value is no stand-in for the whole."""
        return [key for key, how in self.reductions.items() if how in ("sum", "norm")]

    def start_copy(self, through_step: int) -> None:
        rows = [self._open.pop(step) for step in sorted(self._open) if step <= through_step]
        held = [array for row in rows for array in row.held.values()]
        try:
            self._copies.append((rows, self._arrays.fetch(held) if held else list))
        except RuntimeError as error:
            self._copies.append((_without_tensors(rows, error), list))

    def collect(self) -> list[LocalRow]:
        """The rows whose copies were started, as plain numbers."""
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


def is_number(value: Scalar) -> bool:
    """A trainer's metric may also give a matrix or a dict."""
    if hasattr(value, "shape"):
        return bool(math.prod(value.shape) == 1)
    return isinstance(value, int | float)


def as_numbers(metrics: Mapping[str, Scalar], reduce: Reduce) -> dict[str, float]:
    """Checked and read at once, for when no run is under way."""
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
    """A device that has failed takes its values with it, but not those on the host."""
    warn(f"metrics that were still on the device are lost ({describe(error)})")
    for row in rows:
        row.held.clear()
    return list(rows)
