"""Gradient norms by layer and step."""

import math
from typing import Any

import numpy as np

from stepwatch.report.buckets import BROKEN, FROM, HIGH, TO, Span
from stepwatch.report.curves import Curves

LAYER = "grad_norm/"
_MOST_ROWS = 160


def heat_map(curves: Curves, span: Span, columns: int) -> dict[str, Any]:
    """A cell is the log of its maximum, to keep spikes. Steps without a norm have no column."""
    keys = [key for key in curves.names() if key.startswith(LAYER)]
    names = [key.removeprefix(LAYER) for key in keys]
    rows, cells = _rows(names), curves.cells(keys, span, columns)
    broken = cells[BROKEN] >= 0
    firsts = np.where(broken, np.minimum(cells[FROM], cells[BROKEN]), cells[FROM]).min(0)
    lasts = np.maximum(cells[TO], cells[BROKEN]).max(0)
    norms, breaks = [], []
    for members in rows.values():
        highest = cells[HIGH][members].max(0).tolist()
        norms.append([round(math.log10(each), 2) if each > 0 else None for each in highest])
        breaks.append([1 if each else None for each in broken[members].max(0).tolist()])
    return {
        "from": firsts.astype(int).tolist(),
        "to": lasts.astype(int).tolist(),
        "y": list(rows),
        "z": norms,
        "broken": breaks if broken.any() else None,
        "is_grouped": len(rows) < len(names),
    }


def _rows(names: list[str]) -> dict[str, list[int]]:
    """Assign parameters to rows. If there are too many, group them by module, or else by order."""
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
