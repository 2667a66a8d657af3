"""Kills a training job with SIGKILL at random moments, and starts it again each time.

After every kill, each checkpoint must verify and the newest must be no older than any seen before.
At the end the weights must equal those of a run that was never killed.
"""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw
from stepwatch.checkpoint.storage.locations import open_store
from stepwatch.demo.model import VOCABULARY, ByteTransformer

# Each job is forked from a server that has imported these, or imports would be most of the drill.
PRELOADED = [
    "torch._dynamo",
    "stepwatch.hosts.loop.watch",
    "stepwatch.hosts.loop.saved_objects",
    "stepwatch.backends.torch.state.staging",
]


def job(run_dir, steps, device, started, trained):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = ByteTransformer(layers=2, width=64, context=32).to(device)
    model.blocks.insert(1, torch.nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    text = torch.randint(VOCABULARY, (56, 33)).to(device)
    loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=4, shuffle=True)
    saver = sw.CheckpointSaver(save_interval=3, num_checkpoints_to_keep=2)
    options = {"callbacks": [saver], "sinks": [], "run_dir": run_dir}
    started.send(None)
    with sw.Watch(model, optimizer, scheduler=scheduler, accumulate=2, **options) as watch:
        for batch in watch.batches(loader, steps=steps):
            watch.backward(model(*batch))
            watch.step()
            trained.value = watch.clock.step
    torch.save(model.state_dict(), run_dir / "final.pt")


def run(context, run_dir, steps, device, kill_after_s=None):
    """Returns the last step that the job completed."""
    ours, theirs = context.Pipe()
    trained = context.RawValue("q", 0)
    process = context.Process(target=job, args=(run_dir, steps, device, theirs, trained))
    process.start()
    theirs.close()
    ours.recv()
    if kill_after_s is not None:
        time.sleep(kill_after_s)
        os.kill(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode != (0 if kill_after_s is None else -signal.SIGKILL):
        sys.exit(f"the job ended with {process.exitcode}")
    return trained.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    chance, context = random.Random(args.seed), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)

    with tempfile.TemporaryDirectory() as folder:
        killed, unbroken = Path(folder, "killed"), Path(folder, "unbroken")
        store = open_store(killed / "checkpoints")
        newest = lost = in_saves = furthest = 0
        for _ in range(args.kills):
            furthest = max(
                furthest, run(context, killed, 10**9, args.device, chance.uniform(0, 0.6))
            )
            in_saves += any(store.root.glob(".stepwatch-*-*"))
            entries = store.entries()
            steps = [entry.manifest.step for entry in entries if not store.damage(entry)]
            lost += len(steps) < len(entries) or max(steps, default=0) < newest
            newest = max([newest, *steps])

        total = furthest + 5
        for run_dir in (killed, unbroken):
            run(context, run_dir, total, args.device)
        first, second = (torch.load(each / "final.pt") for each in (killed, unbroken))
        is_identical = all(torch.equal(first[key], second[key]) for key in first)
        rows = [row["step"] for row in sw.read_metrics(killed)]
        print(f"{args.kills} kills, {in_saves} of them during a save, over {total} steps")
        print(f"checkpoints lost: {lost}")
        print(f"final weights identical: {is_identical}")
        print(f"steps without a row of metrics: {total - len(rows)}")
    return bool(lost) or not is_identical or len(rows) != total


if __name__ == "__main__":
    sys.exit(main())
