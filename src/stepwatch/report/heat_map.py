"""Gradient norms by layer and step."""

import math
from typing import Any

import numpy as np

from stepwatch.report.digest import LAYER
from stepwatch.report.series import Series

_MOST_ROWS = 160


def heat_map(layers: dict[str, Series]) -> dict[str, Any] | None:
    """Each cell has the logarithm of the highest norm in it, so that no spike is averaged away."""
    if not layers:
        return None
    names = [key.removeprefix(LAYER) for key in layers]
    rows = _rows(names)
    any_one = next(iter(layers.values()))
    highs = np.array([each.high for each in layers.values()])
    broken = np.array([each.broken_at >= 0 for each in layers.values()])
    # Steps on which no norm was logged would be stripes.
    used = np.flatnonzero((highs > -np.inf).any(0) | broken.any(0))
    cells, breaks = [], []
    for members in rows.values():
        highest = highs[members].max(0)[used].tolist()
        cells.append([round(math.log10(each), 2) if each > 0 else None for each in highest])
        breaks.append([1 if each else None for each in broken[members].max(0)[used].tolist()])
    return {
        "x": (any_one.first + used * any_one.width + any_one.width // 2).tolist(),
        "y": list(rows),
        "z": cells,
        "broken": breaks if broken.any() else None,
        "steps_per_cell": any_one.width,
        "is_grouped": len(rows) < len(names),
    }


def _rows(names: list[str]) -> dict[str, list[int]]:
    """Too many parameters are grouped by module, as finely as fits, or else with neighbours."""
    rows: dict[str, list[int]] = {}
    for depth in range(max(name.count(".") for name in names) + 1, 0, -1):
        finer, rows = rows, {}
        for index, name in enumerate(names):
            rows.setdefault(".".join(name.split(".")[:depth]), []).append(index)
        if len(rows) <= _MOST_ROWS:
            if len(rows) >= _MOST_ROWS // 8 or not finer:
                return rows
            rows = finer
            break
    labels, size = list(rows), math.ceil(len(rows) / _MOST_ROWS)
    return {
        f"{labels[start]} …": [i for label in labels[start : start + size] for i in rows[label]]
        for start in range(0, len(labels), size)
    }
