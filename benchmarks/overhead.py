"""What watching costs: watched and bare steps of the same transformer, interleaved.

Exits non-zero if the monitors' median ratio over neighbouring blocks of steps is above the target.
"""

import argparse
import copy
import functools
import platform
import statistics
import sys
import tempfile
import time

import torch

import stepwatch as sw
from stepwatch.demo.model import VOCABULARY, ByteTransformer

TARGET = 1.02
WARM_UP = 20
# A whole number of metric flushes, so that every block pays for as many.
BLOCK = 5


def bare_steps(model, optimizer, batches):
    for batch in batches:
        model(*batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


def watched_steps(model, optimizer, batches, *, guards):
    monitors = [sw.GradMonitor(log_layer_grad_norms=True), sw.LRMonitor()]
    monitors += [sw.SpeedMonitor(), sw.MemoryMonitor()]
    with (
        tempfile.TemporaryDirectory() as run_dir,
        sw.Watch(
            model,
            optimizer,
            clip_norm=1.0,
            callbacks=monitors,
            defaults=guards,
            run_dir=run_dir,
        ) as watch,
    ):
        for batch in watch.batches(batches, steps=len(batches)):
            watch.backward(model(*batch))
            watch.step()
            yield


def time_block(steps, device):
    started = time.perf_counter()
    for _ in range(BLOCK):
        next(steps)
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - started) / BLOCK


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=600, help="timed steps of each kind")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    template = ByteTransformer(layers=12, width=128, context=32).to(args.device)
    blocks = (WARM_UP + args.steps) // BLOCK
    text = torch.randint(VOCABULARY, (blocks * BLOCK, 4, 33), device=args.device)
    batches = [(each[:, :-1], each[:, 1:]) for each in text]

    # A second bare loop shows how far two runs of the same code lie apart.
    loops = {
        "bare": bare_steps,
        "monitors": functools.partial(watched_steps, guards=False),
        "with guards": functools.partial(watched_steps, guards=True),
        "bare again": bare_steps,
    }
    models = {name: copy.deepcopy(template) for name in loops}
    running = {
        name: loops[name](model, torch.optim.AdamW(model.parameters(), fused=True), batches)
        for name, model in models.items()
    }
    seconds = {name: [] for name in loops}
    others_before = time.process_time() - time.thread_time()
    for block in range(blocks):
        order, first = list(loops), block % len(loops)
        for name in order[first:] + order[:first]:
            seconds[name].append(time_block(running[name], args.device))
    other_threads_s = time.process_time() - time.thread_time() - others_before
    for steps in running.values():
        next(steps, None)

    timed = {name: values[WARM_UP // BLOCK :] for name, values in seconds.items()}
    tensors = len(list(template.parameters()))
    print(f"\n{tensors} tensors, {args.device}, {platform.machine()}, torch {torch.__version__}")
    ratios = {}
    for name, values in timed.items():
        pairs = [value / bare for value, bare in zip(values, timed["bare"], strict=True)]
        low, ratios[name], high = statistics.quantiles(pairs, n=4)
        print(
            f"{name:<11} {1000 * statistics.median(values):7.2f} ms a step   "
            f"{ratios[name]:.4f} times bare (quartiles {low:.4f} to {high:.4f})"
        )
    background_s = other_threads_s / (2 * len(batches))  # Two loops are watched.
    share = background_s / statistics.median(timed["bare"])
    print(f"background threads: {1000 * background_s:.2f} ms of CPU a step, {share:.2%} of bare")
    weights = zip(models["bare"].parameters(), models["with guards"].parameters(), strict=True)
    print(f"weights identical: {all(torch.equal(bare, watched) for bare, watched in weights)}")
    return ratios["monitors"] > TARGET


if __name__ == "__main__":
    sys.exit(main())
