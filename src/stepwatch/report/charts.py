"""The data of the report's charts: curves, their sections, markers and the heat map."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwatch.api.metrics import eval_loss_key
from stepwatch.report.digest import LAYER, MAIN, SAVES, Digest
from stepwatch.report.series import Series
from stepwatch.verdict.incidents import cause_of, title_of

_OWN = "Your metrics"
_RANKS = "Ranks side by side"
_SECTIONS = {
    "Throughput": (
        "speed/tokens_per_s",
        "speed/samples_per_s",
        "speed/mfu",
        "speed/step_s",
        "speed/data_wait_s",
    ),
    "Evaluation": ("eval/",),
    "Memory": ("memory/rss", "memory/allocated", "memory/peak_allocated", "memory/reserved"),
    "Compression": (
        "compression",
        "sparsity/",
        "distill/",
        "svd_layers",
        "low_rank/",
        "layer_rank/",
    ),
    "GPU": ("gpu/",),
    "Inside the model": (
        *("activation_", "local_", "device_local_", "adam_", "weight_norm", "update_ratio"),
        *("stable_rank", "max_eigenvalue", "weight_"),
    ),
    _RANKS: (),
    _OWN: (),
    "Other metrics": (
        *("train/samples", "train/tokens", "grad/", "lr/", "guard/", "speed/", "time/", "memory/"),
        *("stepwatch/", "quant_start_epoch"),
    ),
}
_FOLDED = ("Inside the model", "Other metrics")
_MOST_CHARACTERS = 200

_MOST_ROWS = 160


class Section(NamedTuple):
    title: str
    charts: list[dict[str, Any]]
    is_folded: bool


def main_curves(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    """Return the panels for loss, gradient norm and learning rate, where a run has logged them."""
    panels = []
    for key, title in zip(MAIN, ("Loss", "Gradient norm", "Learning rate"), strict=True):
        lines = [
            {"run": index, **digest.series[name].curve(digest.exact.get(name)), "key": name}
            for index, digest in enumerate(digests)
            for name in ([key, eval_loss_key(digest.series)] if key == MAIN[0] else [key])
            if name and name in digest.series
        ]
        if lines:
            panels.append({"title": title, "lines": lines})
    return panels


def marks(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for index, digest in enumerate(digests):
        run = digest.run
        saves = digest.series[SAVES].curve()["x"] if SAVES in digest.series else []
        found += [{"run": index, "type": "save", "step": step, "text": "Saved"} for step in saves]
        found += [
            {"run": index, "type": "restart", "step": start["step"], "text": "Restarted"}
            for start in run.starts[1:][-200:]
            if start.get("end_step") != start["step"]
        ]
        found += [
            {
                "run": index,
                "type": "incident",
                "step": incident.step,
                "text": f"{title_of(cause_of(incident))} ({incident.action})",
                "anchor": f"incident-{index}-{number}",
            }
            for number, incident in enumerate(run.incidents.shown())
        ]
    return found


def sections(digests: Sequence[Digest]) -> list[Section]:
    charts: dict[str, list[dict[str, Any]]] = {title: [] for title in _SECTIONS}
    for key in dict.fromkeys(key for digest in digests for key in digest.series):
        if key not in (*MAIN, SAVES):
            lines = [
                {"run": index, **digest.series[key].curve()}
                for index, digest in enumerate(digests)
                if key in digest.series
            ]
            charts[_section_of(key)].append({"key": key[:_MOST_CHARACTERS], "lines": lines})
    for index, digest in enumerate(digests):
        for key, ranks in digest.ranks.items():
            lines = [{"rank": rank, **ranks[rank].curve()} for rank in sorted(ranks)]
            charts[_RANKS].append({"key": key[:_MOST_CHARACTERS], "run": index, "lines": lines})
    return [Section(title, each, title in _FOLDED) for title, each in charts.items() if each]


def _section_of(key: str) -> str:
    return next((title for title, starts in _SECTIONS.items() if key.startswith(starts)), _OWN)


def heat_map(layers: dict[str, Series]) -> dict[str, Any] | None:
    """Return gradient norms by layer and step. A cell is the log of its maximum, to keep spikes."""
    if not layers:
        return None
    names = [key.removeprefix(LAYER) for key in layers]
    rows = _heat_map_rows(names)
    any_one = next(iter(layers.values()))
    highs = np.array([each.high for each in layers.values()])
    broken = np.array([each.broken_at >= 0 for each in layers.values()])
    # Drop the steps without a norm, which would show as empty stripes.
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


def _heat_map_rows(names: list[str]) -> dict[str, list[int]]:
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
