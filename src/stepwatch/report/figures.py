"""The few numbers that stand beside a verdict."""

import math
from collections.abc import Callable

from stepwatch.report.glance import Glance
from stepwatch.report.history import EVAL_LOSS
from stepwatch.sinks.formatting import amount, duration

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "train/loss": ("Loss", "{:.4g}".format),
    EVAL_LOSS: ("Evaluation loss", "{:.4g}".format),
    "speed/tokens_per_s": ("Tokens/s", amount),
    "speed/samples_per_s": ("Samples/s", amount),
    "speed/mfu": ("MFU", "{:.1%}".format),
    "time/eta_s": ("Time left", duration),
}


def latest_values(run: Glance) -> dict[str, float]:
    values = {key: value for key in _FIGURES if (value := run.latest(key)) is not None}
    if run.state != "running":
        values.pop("time/eta_s", None)
    return values


def labelled_figures(values: dict[str, float]) -> dict[str, str]:
    return {
        label: show(values[key]) if math.isfinite(values[key]) else str(values[key])
        for key, (label, show) in _FIGURES.items()
        if key in values and not (label == "Samples/s" and "speed/tokens_per_s" in values)
    }
