"""Combines the ranks' rows into one, even if each rank logged different keys."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from stepwatch.api.arrays import Array
from stepwatch.api.metrics import Reduce
from stepwatch.api.ranks import Ranks
from stepwatch.api.records import Row

Exchange: TypeAlias = Generator[list[float], list[float], list[Row]]
"""Yields numbers and is sent their sums, so that each round can ride in a step's collective."""


@dataclass
class LocalRow:
    """What one rank logged for one step."""

    step: int
    time: float
    values: dict[str, float] = field(default_factory=dict)
    held: dict[tuple[str, ...], Array] = field(default_factory=dict)


class PendingReduction:
    """`next_round` holds the numbers to sum, or `None` once the rows are reduced."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._rows: list[Row] = []
        self.next_round: list[float] | None = next(exchange)

    def receive(self, sums: list[float]) -> None:
        try:
            self.next_round = self._exchange.send(sums)
        except StopIteration as done:
            self.next_round, self._rows = None, done.value

    def finish(self, ranks: Ranks) -> list[Row]:
        """Run the remaining rounds with collectives of their own."""
        while self.next_round is not None:
            self.receive(ranks.sum(self.next_round))
        return self._rows


class Reducer:
    """Reduces rows over the ranks, sending each key's name only once.

    After that, the key has a fixed position in its group (the prefix before the first `/`). A group
    is sent only for rows in which some rank logged it. A monitor that is not due therefore costs
    one number per row, however many keys it has.
    """

    def __init__(self, ranks: Ranks, reductions: Mapping[str, Reduce]) -> None:
        self._ranks = ranks
        self._reductions = reductions
        self._groups: dict[str, dict[str, Reduce]] = {}
        self._shared: set[str] = set()

    def reduce(self, rows: Sequence[LocalRow]) -> Exchange:
        """Takes at most two rounds. Every rank must pass rows for the same steps."""
        new = {
            key: how
            for key, how in self._reductions.items()
            if how not in ("none", "local") and key not in self._shared
        }
        known = list(self._groups)
        ours = [set(map(_group, self._shared & row.values.keys())) for row in rows]
        flags = [float(group in groups) for groups in ours for group in known]
        has_new, *counts = yield [float(bool(new)), *flags]
        grown = self._learn(new) if has_new else set()
        layouts, is_there = [], iter(counts)
        for _ in rows:
            present = grown | {group for group in known if next(is_there)}
            groups = (keys for group, keys in self._groups.items() if group in present)
            layouts.append([each for keys in groups for each in keys.items()])

        pairs = list(zip(rows, layouts, strict=True))
        numbers, largest = _pack(pairs)
        wait_for_maxima = self._ranks.start_max(largest) if largest else list
        sums = iter((yield numbers) if numbers else ())
        maxima = iter(wait_for_maxima())
        reduced = []
        for row, layout in pairs:
            values = dict(row.values)
            for key, how in layout:
                count, total = next(sums), next(sums)
                if how == "max":
                    total += next(maxima)
                if count:
                    values[key] = _finish(how, count, total)
            reduced.append(Row(row.step, row.time, values))
        return reduced

    def _learn(self, new: Mapping[str, Reduce]) -> set[str]:
        """Give every rank's new keys their positions. Return the groups that have grown."""
        grown = set()
        for keys in self._ranks.gather(new or None).values():
            for key in [each for each in keys if each not in self._shared]:
                self._groups.setdefault(_group(key), {})[key] = keys[key]
                self._shared.add(key)
                grown.add(_group(key))
        return grown


def _pack(
    pairs: Sequence[tuple[LocalRow, Sequence[tuple[str, Reduce]]]],
) -> tuple[list[float], list[float]]:
    """Return a count and a value to sum for each key, and the values to take the maximum of."""
    numbers: list[float] = []
    largest = []
    for row, layout in pairs:
        for key, how in layout:
            value = row.values.get(key)
            if how == "max":  # A maximum may lose a NaN, so that goes into the sum.
                is_nan = value is not None and math.isnan(value)
                largest.append(-math.inf if value is None or is_nan else value)
                value = value if value is None or is_nan else 0.0
            numbers += (
                (0.0, 0.0) if value is None else (1.0, value * value if how == "norm" else value)
            )
    return numbers, largest


def _group(key: str) -> str:
    return key.partition("/")[0]


def _finish(how: Reduce, count: float, total: float) -> float:
    if how == "norm":
        return math.sqrt(total)
    return total / count if how == "mean" else total
