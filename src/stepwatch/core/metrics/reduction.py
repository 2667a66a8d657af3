"""Makes one row of every rank's, whatever keys each of them logged."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

from stepwatch.core.exchange import Exchange, gather
from stepwatch.core.host import Ranks
from stepwatch.core.metrics.buffer import LocalRow, Reduce
from stepwatch.core.records import Row


class Reducer:
    """Ranks tell each other a key once. From then on its values have a fixed place in the sum."""

    def __init__(self, ranks: Ranks, reductions: Mapping[str, Reduce]) -> None:
        self._ranks = ranks
        self._reductions = reductions
        self._shared: dict[str, Reduce] = {}

    def reduce(self, rows: Sequence[LocalRow]) -> Exchange[list[Row]]:
        """At most three rounds. Every rank must bring rows for the same steps."""
        new = {
            key: how
            for key, how in self._reductions.items()
            if how not in ("none", "local") and key not in self._shared
        }
        for keys in (yield from gather(self._ranks, new or None)).values():
            for key, how in keys.items():
                self._shared.setdefault(key, how)

        numbers = [number for row in rows for number in self._spread(row)]
        sums = iter((yield numbers) if numbers else ())
        reduced = []
        for row in rows:
            values = dict(row.values)
            for key, how in self._shared.items():
                slots = list(islice(sums, 2 * self._width(how)))
                parts = [(n, total) for n, total in zip(slots[::2], slots[1::2], strict=True) if n]
                if parts:
                    values[key] = _combine(how, parts)
            reduced.append(Row(row.step, row.time, values))
        return reduced

    def _width(self, how: Reduce) -> int:
        # A sum cannot take a maximum, so each rank gets a place of its own.
        return self._ranks.world_size if how == "max" else 1

    def _spread(self, row: LocalRow) -> list[float]:
        numbers = []
        for key, how in self._shared.items():
            slots = [0.0] * (2 * self._width(how))
            if key in row.values:
                place = 2 * self._ranks.rank if how == "max" else 0
                value = row.values[key]
                slots[place : place + 2] = 1.0, value * value if how == "norm" else value
            numbers += slots
        return numbers


def _combine(how: Reduce, parts: Sequence[tuple[float, float]]) -> float:
    if how == "max":
        values = [value for _, value in parts]
        return math.nan if any(map(math.isnan, values)) else max(values)
    ((count, total),) = parts
    if how == "norm":
        return math.sqrt(total)
    return total / count if how == "mean" else total
