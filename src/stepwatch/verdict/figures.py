"""A run's headline figures, as the status and the report show them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from stepwatch.api.metrics import EVAL_LOSS
from stepwatch.sinks.formatting import amount, duration
from stepwatch.verdict.glance import Glance

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "train/loss": ("Loss", "{:.4g}".format),
    EVAL_LOSS: ("Evaluation loss", "{:.4g}".format),
    "speed/tokens_per_s": ("Tokens/s", amount),
    "speed/samples_per_s": ("Samples/s", amount),
    "speed/mfu": ("MFU", "{:.1%}".format),
    "time/eta_s": ("Time left", duration),
}


class Figure(NamedTuple):
    text: str
    value: float


def latest_values(run: Glance) -> dict[str, float]:
    values = {key: value for key in _FIGURES if (value := run.latest(key)) is not None}
    if run.state != "running":
        values.pop("time/eta_s", None)
    return values


def labelled_figures(values: dict[str, float]) -> dict[str, Figure]:
    return {
        label: Figure((show if math.isfinite(values[key]) else str)(values[key]), values[key])
        for key, (label, show) in _FIGURES.items()
        if key in values and not (label == "Samples/s" and "speed/tokens_per_s" in values)
    }
