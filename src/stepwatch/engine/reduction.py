"""Combines the ranks' rows into one, even if each rank logged different keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from stepwatch.api.host import Array, Ranks
from stepwatch.api.metrics import Reduce
from stepwatch.api.records import Row
from stepwatch.engine.collectives import Exchange, gather, with_extra_sums


@dataclass
class LocalRow:
    """What one rank logged for one step."""

    step: int
    time: float
    values: dict[str, float] = field(default_factory=dict)
    held: dict[tuple[str, ...], Array] = field(default_factory=dict)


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

    def reduce(self, rows: Sequence[LocalRow]) -> Exchange[list[Row]]:
        """Takes at most three rounds. Every rank must pass rows for the same steps."""
        new = {
            key: how
            for key, how in self._reductions.items()
            if how not in ("none", "local") and key not in self._shared
        }
        known = list(self._groups)
        ours = [{_group(key) for key in row.values if key in self._shared} for row in rows]
        flags = [float(group in groups) for groups in ours for group in known]
        new_keys, counts = yield from with_extra_sums(gather(self._ranks, new or None), flags)
        grown = set()
        for keys in new_keys.values():
            for key, how in keys.items():
                self._groups.setdefault(_group(key), {}).setdefault(key, how)
                self._shared.add(key)
                grown.add(_group(key))
        layouts, is_there = [], iter(counts)
        for _ in rows:
            present = grown | {group for group in known if next(is_there)}
            groups = (keys for group, keys in self._groups.items() if group in present)
            layouts.append([each for keys in groups for each in keys.items()])

        pairs = list(zip(rows, layouts, strict=True))
        numbers = [number for row, layout in pairs for number in self._pack(row, layout)]
        sums = iter((yield numbers) if numbers else ())
        reduced = []
        for row, layout in pairs:
            values = dict(row.values)
            for key, how in layout:
                slots = list(islice(sums, 2 * self._width(how)))
                parts = [(n, total) for n, total in zip(slots[::2], slots[1::2], strict=True) if n]
                if parts:
                    values[key] = _combine(how, parts)
            reduced.append(Row(row.step, row.time, values))
        return reduced

    def _width(self, how: Reduce) -> int:
        # A sum cannot take a maximum, so each rank gets its own slot.
        return self._ranks.world_size if how == "max" else 1

    def _pack(self, row: LocalRow, layout: Sequence[tuple[str, Reduce]]) -> list[float]:
        numbers = []
        for key, how in layout:
            slots = [0.0] * (2 * self._width(how))
            if key in row.values:
                place = 2 * self._ranks.rank if how == "max" else 0
                value = row.values[key]
                slots[place : place + 2] = 1.0, value * value if how == "norm" else value
            numbers += slots
        return numbers


def _group(key: str) -> str:
    return key.partition("/")[0]


def _combine(how: Reduce, parts: Sequence[tuple[float, float]]) -> float:
    if how == "max":
        values = [value for _, value in parts]
        return math.nan if any(map(math.isnan, values)) else max(values)
    ((count, total),) = parts
    if how == "norm":
        return math.sqrt(total)
    return total / count if how == "mean" else total
