"""Which curves a report draws, and under which heading."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stepwatch.report.digest import MAIN, SAVES, Digest
from stepwatch.report.history import eval_loss_key
from stepwatch.report.incidents import cause_of, title_of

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
    "Other figures": (
        *("train/samples", "train/tokens", "grad/", "lr/", "guard/", "speed/", "time/", "memory/"),
        *("stepwatch/", "quant_start_epoch"),
    ),
}
_FOLDED = ("Inside the model", "Other figures")
_MOST_CHARACTERS = 200


class Section(NamedTuple):
    title: str
    charts: list[dict[str, Any]]
    is_folded: bool


def main_curves(digests: Sequence[Digest]) -> list[dict[str, Any]]:
    """Loss, gradient norm and learning rate: those that any run has."""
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
            {"run": index, "type": "restart", "step": start["step"], "text": "Started again"}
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
