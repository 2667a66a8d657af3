"""The demo: a training loop as a user would write it, with injected faults and a summary."""

import math
from pathlib import Path
from statistics import median

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.demo.corpus import CONTEXT, Corpus
from stepwatch.demo.model import ByteTransformer
from stepwatch.guards.rollback import Rollback
from stepwatch.guards.spike import SpikeGuard
from stepwatch.hosts.loop.watch import Watch
from stepwatch.monitors.grad import GradMonitor
from stepwatch.monitors.lr import LRMonitor
from stepwatch.monitors.memory import MemoryMonitor
from stepwatch.monitors.speed import SpeedMonitor
from stepwatch.report.file import write_report
from stepwatch.run_folder.readers import read_incidents, read_metrics
from stepwatch.sinks.formatting import amount, duration, size

_BATCH_SIZE = 16
_EVALUATIONS = 4
_MAX_HELD_OUT_WINDOWS = 256

# With fewer steps, the rules would not have learned what is normal before the first fault.
_MIN_STEPS = 160
_HIGH_LR_STEPS = 8
_HIGH_LR_FACTOR = 300


def run_demo(corpus: Corpus, run_dir: Path, steps: int, *, guards: bool) -> None:
    # A model this small gains little from more threads, and they slow it down on a busy machine.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = ByteTransformer(layers=3, width=96, context=CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _lr_factor(step / steps, steps)
    )
    loader = DataLoader(TensorDataset(*_windows(corpus.training)), _BATCH_SIZE, shuffle=True)
    held_out = [each[:_MAX_HELD_OUT_WINDOWS] for each in _windows(corpus.held_out)]
    evaluated = {math.ceil(steps * part / _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)}

    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a transformer of {parameters:,} parameters on {corpus.source}.", flush=True)
    faults = _FaultInjector(steps, optimizer)
    monitors = [
        GradMonitor(log_layer_grad_norms=True),
        LRMonitor(),
        SpeedMonitor(),
        MemoryMonitor(),
    ]
    with Watch(
        model,
        optimizer,
        scheduler=scheduler,
        clip_norm=1.0,
        callbacks=[*monitors, SpikeGuard(), Rollback(every=20)] if guards else monitors,
        defaults=guards,
        run_dir=run_dir,
        run_name="demo",
    ) as watch:
        for batch in watch.batches(loader, steps=steps):
            watch.backward(model(*faults.inject(watch.clock.step + 1, *batch)))
            watch.step()
            if watch.clock.step in evaluated:
                with watch.evaluating(), torch.no_grad():
                    watch.log({"loss": model(*held_out)})
    print(f"\n{summary(run_dir)}")
    if guards:
        print(f"\nFor the story of each incident, run: stepwatch explain {run_dir}")
    print(f"\nOpen {write_report([run_dir])} in a browser.")


def _windows(data: bytes) -> tuple[Tensor, Tensor]:
    windows = (
        torch.frombuffer(bytearray(data), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    )
    return windows[:, :-1], windows[:, 1:]


def _lr_factor(progress: float, steps: int) -> float:
    """Warm up over the first 5% of the steps, and decay along a cosine to 10% of the peak."""
    warm_up = min(1.0, 20 * (progress + 1 / steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * progress))


class _FaultInjector:
    """Injects the demo's faults, and announces each so that nobody mistakes it for a real one."""

    def __init__(self, steps: int, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        is_long = steps >= _MIN_STEPS
        self._corrupt_at = 3 * steps // 10 if is_long else None
        self._high_lr_at = 11 * steps // 20 if is_long else None
        self._nan_at = 17 * steps // 20 if steps > 2 else None
        if not is_long:
            print(
                f"With {_MIN_STEPS} steps or more, the demo also injects a spike and a divergence."
            )

    def inject(self, step: int, text: Tensor, following: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Inject the fault of `step`, if any. Return the batch, with a weight for each sample."""
        weights = torch.ones(len(text))
        if step == self._corrupt_at:
            _announce(step, "a corrupt batch, whose bytes are all 0xFF")
            text, following = torch.full_like(text, 0xFF), torch.full_like(following, 0xFF)
        if step == self._nan_at:
            _announce(step, "a batch in which one sample's weight is NaN")
            weights[0] = math.nan
        if step == self._high_lr_at:
            _announce(step, f"{_HIGH_LR_STEPS} steps at {_HIGH_LR_FACTOR} times the learning rate")
        if self._high_lr_at and 0 <= step - self._high_lr_at < _HIGH_LR_STEPS:
            for group in self._optimizer.param_groups:
                group["lr"] *= _HIGH_LR_FACTOR  # The scheduler resets it after the step.
        return text, following, weights


def _announce(step: int, what: str) -> None:
    print(f"Injected on purpose at step {step}: {what}.\n", end="", flush=True)


def summary(run_dir: Path) -> str:
    rows = read_metrics(run_dir)
    last = rows[-1]

    def series(key: str) -> list[float]:
        return [row[key] for row in rows if key in row]

    def first_and_last(key: str) -> str:
        return f"{series(key)[0]:.3f} -> {series(key)[-1]:.3f}"

    def share(key: str) -> str:
        return f"{sum(series(key)) / last['time/train_s']:.1%} of training time"

    finite = [row for row in rows if math.isfinite(row["grad/norm"])]
    norms, layers = [row["grad/norm"] for row in finite], finite[-1]
    largest = max((key for key in layers if key.startswith("grad_norm/")), key=layers.__getitem__)
    found = read_incidents(run_dir)
    incidents = [f"{e['kind']} at step {e['step']} ({e['action']})" for e in found]
    causes = {e["step"]: e["evidence"]["because"] for e in found if "because" in e["evidence"]}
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
            f"{duration(median(series('speed/step_s')))} per step"
        ),
        "waiting for data": share("speed/data_wait_s"),
        "stepwatch itself": share("stepwatch/overhead_s"),
        "memory": f"{size(max(series('memory/rss_bytes')))} resident at most",
        "incidents": ", ".join(incidents) or "none",
        **{f"why, at step {step}": because for step, because in causes.items()},
        "outcome": "ok: the weights are finite"
        if math.isfinite(series("eval/loss")[-1])
        else "ruined: the weights are NaN",
        "run folder": str(run_dir),
    }
    return "\n".join(["Summary", *(f"  {label:<17} {text}" for label, text in lines.items())])
