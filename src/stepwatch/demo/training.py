"""The demo's training loop, written as a user would write it."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from stepwatch.demo.corpus import CONTEXT, Corpus
from stepwatch.demo.model import ByteTransformer
from stepwatch.demo.summary import summary
from stepwatch.demo.trouble import Trouble
from stepwatch.guards.rollback import Rollback
from stepwatch.guards.spike import SpikeGuard
from stepwatch.hosts.loop.watch import Watch
from stepwatch.monitors.grad import GradMonitor
from stepwatch.monitors.lr import LRMonitor
from stepwatch.monitors.memory import MemoryMonitor
from stepwatch.monitors.speed import SpeedMonitor
from stepwatch.report.page import write_report

_BATCH_SIZE = 16
_EVALUATIONS = 4
_MAX_HELD_OUT_WINDOWS = 256


def run_demo(corpus: Corpus, run_dir: Path, steps: int, *, guards: bool) -> None:
    # A model this small gains little from more, and threads that wait for a busy core cost much.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = ByteTransformer(layers=3, width=96, context=CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: _rate(step / steps, steps)
    )
    loader = DataLoader(TensorDataset(*_windows(corpus.training)), _BATCH_SIZE, shuffle=True)
    held_out = [each[:_MAX_HELD_OUT_WINDOWS] for each in _windows(corpus.held_out)]
    evaluated = {math.ceil(steps * part / _EVALUATIONS) for part in range(1, _EVALUATIONS + 1)}

    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a transformer of {parameters:,} parameters on {corpus.source}.", flush=True)
    trouble = Trouble(steps, optimizer)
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
            watch.backward(model(*trouble.strike(watch.clock.step + 1, *batch)))
            watch.step()
            if watch.clock.step in evaluated:
                with watch.evaluating(), torch.no_grad():
                    watch.log({"loss": model(*held_out)})
    print(f"\n{summary(run_dir)}")
    print(f"\nOpen {write_report([run_dir])} in a browser.")


def _windows(data: bytes) -> tuple[Tensor, Tensor]:
    windows = (
        torch.frombuffer(bytearray(data), dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT)
    )
    return windows[:, :-1], windows[:, 1:]


def _rate(progress: float, steps: int) -> float:
    """A warm-up over the first twentieth, under a cosine that ends at a tenth."""
    warm_up = min(1.0, 20 * (progress + 1 / steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * progress))
