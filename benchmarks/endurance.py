"""A million watched steps: memory must stay level, and the last steps be as fast as the first.

A bare loop takes turns with it, since the machine's own speed drifts over minutes.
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

MOST_GROWTH_MB, MOST_SLOWDOWN = 20, 1.05
BLOCK, BARE_BLOCK = 1000, 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=1_000_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = torch.nn.Linear(8, 1).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # Random, so that the guards have a live curve to follow.
    batches = [
        (torch.randn(4, 8).to(args.device), torch.randn(4, 1).to(args.device)) for _ in range(997)
    ]
    loss_of = torch.nn.functional.mse_loss

    def time_bare():
        started = time.perf_counter()
        for inputs, targets in batches[:BARE_BLOCK]:
            loss_of(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - started) / BARE_BLOCK

    seconds, ratios, megabytes = [], [], []
    with tempfile.TemporaryDirectory() as run_dir:
        callbacks = [sw.GradMonitor(log_layer_grad_norms=True)]
        with sw.Watch(
            model, optimizer, clip_norm=1.0, callbacks=callbacks, run_dir=run_dir
        ) as watch:
            data = watch.batches(batches, steps=args.steps)
            for _ in range(args.steps // BLOCK):
                started = time.perf_counter()
                for inputs, targets in itertools.islice(data, BLOCK):
                    watch.backward(loss_of(model(inputs), targets))
                    watch.step()
                seconds.append((time.perf_counter() - started) / BLOCK)
                ratios.append(seconds[-1] / time_bare())
                megabytes.append(psutil.Process().memory_info().rss / 1e6)

    warm_up, tenth = max(1, len(seconds) // 100), max(1, len(seconds) // 10)
    first, last = slice(warm_up, warm_up + tenth), slice(-tenth, None)
    growth = max(megabytes[warm_up:]) - megabytes[warm_up - 1]
    slowdown = statistics.median(ratios[last]) / statistics.median(ratios[first])
    times = [f"{1e6 * statistics.median(seconds[part]):.0f} us" for part in (first, last)]
    print(f"\nRSS grew by at most {growth:.1f} MB after step {warm_up * BLOCK:,}")
    print(f"a step: {times[0]} in the first tenth, {times[1]} in the last")
    print(f"against the bare loop, the last take {slowdown:.3f} times as long as the first")
    return growth >= MOST_GROWTH_MB or slowdown > MOST_SLOWDOWN


if __name__ == "__main__":
    sys.exit(main())
