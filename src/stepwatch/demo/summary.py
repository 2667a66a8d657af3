"""What a finished run's folder says, in a few lines."""

import math
from pathlib import Path
from statistics import median

from stepwatch.run_folder.readers import read_incidents, read_metrics
from stepwatch.sinks.formatting import amount, duration, size


def summary(run_dir: Path) -> str:
    rows = read_metrics(run_dir)
    last = rows[-1]

    def series(key: str) -> list[float]:
        return [row[key] for row in rows if key in row]

    def first_and_last(key: str) -> str:
        return f"{series(key)[0]:.3f} -> {series(key)[-1]:.3f}"

    def share(key: str) -> str:
        return f"{sum(series(key)) / last['time/train_s']:.1%} of training time"

    sound = [row for row in rows if math.isfinite(row["grad/norm"])]
    norms, layers = [row["grad/norm"] for row in sound], sound[-1]
    largest = max((key for key in layers if key.startswith("grad_norm/")), key=layers.__getitem__)
    incidents = [
        f"{e['kind']} at step {e['step']} ({e['action']})" for e in read_incidents(run_dir)
    ]
    lines = {
        "steps": f"{last['step']} in {duration(last['time/elapsed_s'])}",
        "training loss": first_and_last("train/loss"),
        "held-out loss": first_and_last("eval/loss"),
        "gradient norm": (
            f"median {median(norms):.3g}, highest {max(norms):.3g}, "
            f"clipped in {sum(series('grad/clipped')):.0f} steps"
        ),
        "largest gradient": f"{largest.removeprefix('grad_norm/')} ({layers[largest]:.3g})",
        "speed": (
            f"{amount(last['speed/tokens_per_s'])} tokens/s, "
            f"{duration(median(series('speed/step_s')))} a step"
        ),
        "waiting for data": share("speed/data_wait_s"),
        "stepwatch itself": share("stepwatch/overhead_s"),
        "memory": f"{size(max(series('memory/rss_bytes')))} resident at most",
        "incidents": ", ".join(incidents) or "none",
        "outcome": "sound: the weights are finite"
        if math.isfinite(series("eval/loss")[-1])
        else "ruined: the weights are NaN",
        "run folder": str(run_dir),
    }
    return "\n".join(["Summary", *(f"  {label:<17} {text}" for label, text in lines.items())])
