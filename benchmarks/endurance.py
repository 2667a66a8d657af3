"""A million watched steps: memory must stay level, and the last steps be as fast as the first.

A machine's speed drifts over minutes. So the last steps take turns with a new run's first.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time

import psutil
import torch

import stepwatch as sw

MOST_GROWTH_MB, MOST_SLOWDOWN = 20, 1.02
BLOCK = 100


def watched_run(device, steps):
    """Yields the seconds that a step took, for each block of steps."""
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # Random, so that the guards have a live curve to follow.
    batches = [(torch.randn(4, 8).to(device), torch.randn(4, 1).to(device)) for _ in range(997)]
    callbacks = [sw.GradMonitor(log_layer_grad_norms=True)]
    with (
        tempfile.TemporaryDirectory() as run_dir,
        sw.Watch(model, optimizer, clip_norm=1.0, callbacks=callbacks, run_dir=run_dir) as watch,
    ):
        data = watch.batches(batches, steps=steps)
        for _ in range(steps // BLOCK):
            started = time.perf_counter()
            for inputs, targets in itertools.islice(data, BLOCK):
                watch.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                watch.step()
            yield (time.perf_counter() - started) / BLOCK


def resident_mb():
    return psutil.Process().memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=1_000_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    blocks = args.steps // BLOCK
    warm_up, compared = max(1, blocks // 100), max(2, blocks // 50)

    old = watched_run(args.device, (blocks + compared) * BLOCK)
    megabytes = [resident_mb() for _ in itertools.islice(old, blocks)]
    growth = max(megabytes[warm_up:]) - megabytes[warm_up - 1]
    new = watched_run(args.device, compared * BLOCK)
    pairs = list(zip(old, new, strict=True))
    low, slowdown, high = statistics.quantiles((last / first for last, first in pairs), n=4)
    last, first = (1e6 * statistics.median(each) for each in zip(*pairs, strict=True))

    print(f"\nRSS grew by at most {growth:.1f} MB from step {warm_up * BLOCK:,} to {args.steps:,}")
    print(f"the next {compared * BLOCK:,} steps take {last:.0f} us, a new run's {first:.0f} us")
    print(f"that is {slowdown:.3f} times as long ({low:.3f} to {high:.3f})")
    return growth >= MOST_GROWTH_MB or slowdown > MOST_SLOWDOWN


if __name__ == "__main__":
    sys.exit(main())
