"""Formats metrics for people to read."""

import math
import time
from collections.abc import Callable, Mapping


def moment(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
    except (OverflowError, ValueError, OSError):
        return "an unknown time"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"


def amount(value: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= limit:
            return f"{value / (1e3 if suffix == 'k' else limit):.1f}{suffix}"
    return f"{value:.4g}"


def size(value: float) -> str:
    return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


_LABELS: dict[str, tuple[str, Callable[[float], str]]] = {
    "train/loss": ("loss", "{:.4g}".format),
    "grad/norm": ("grad norm", "{:.3g}".format),
    "lr/group0": ("lr", "{:.3g}".format),
    "speed/step_s": ("step time", duration),
    "speed/tokens_per_s": ("tokens/s", amount),
    "speed/samples_per_s": ("samples/s", amount),
    "speed/mfu": ("MFU", "{:.1%}".format),
    "memory/peak_allocated_bytes": ("peak memory", size),
    "time/eta_s": ("ETA", lambda seconds: duration(round(seconds)) if seconds >= 0.5 else "0 s"),
}


def labelled(key: str, value: float) -> str:
    label, show = _LABELS.get(key, (key, "{:.4g}".format))
    return f"{label} {show(value) if math.isfinite(value) else value}"


def headline_keys(metrics: Mapping[str, float]) -> list[str]:
    rate = "speed/tokens_per_s" if "speed/tokens_per_s" in metrics else "speed/samples_per_s"
    return [
        "train/loss",
        "grad/norm",
        "lr/group0",
        rate if rate in metrics else "speed/step_s",
        "speed/mfu",
        "memory/peak_allocated_bytes",
    ]
