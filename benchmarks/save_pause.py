"""How long a save holds training up, beside a plain copy, `torch.save` and `dcp.async_save`.

Exits non-zero if the pause is more than twice a copy of the state into a warm buffer.
"""

import argparse
import itertools
import shutil
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import stepwatch as sw

TARGET = 2.0
WIDTH = 1024


def seconds(action, device):
    started = time.perf_counter()
    result = action()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - started, result


def is_writing():
    return any(thread.name == "stepwatch-save" for thread in threading.enumerate())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(1)

    # A weight and its two Adam moments are 12 bytes.
    layers = round(args.gigabytes * 1e9 / (12 * WIDTH**2))
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.to(args.device).parameters(), lr=1e-5, fused=True)
    batch = torch.randn(8, WIDTH, device=args.device)
    due = set()
    saver = sw.CheckpointSaver(save_interval=lambda run: run.step in due, num_checkpoints_to_keep=1)
    pauses = {name: [] for name in ("plain copy", "stepwatch", "torch.save", "dcp.async_save")}
    steps = {"idle": [], "writing": []}
    writes, buffers = [], {}

    with (
        tempfile.TemporaryDirectory() as folder,
        sw.Watch(model, optimizer, callbacks=[saver], sinks=[], run_dir=folder) as watch,
    ):
        batches = watch.batches(itertools.repeat(batch), steps=10**9)
        next(batches)

        def step():
            watch.backward(model(batch).square().mean())
            watch.step()

        def time_step():
            taken, _ = seconds(step, args.device)
            return taken, seconds(lambda: next(batches), args.device)[0]

        def copy():
            for key, tensor in state.items():
                buffers[key].copy_(tensor)

        # The first round warms every buffer up, and is left out.
        for _ in range(1 + args.rounds):
            steps["idle"] += [time_step()[0] for _ in range(3)]
            state = dict(model.state_dict())
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"{index}.{name}": tensor for name, tensor in moments.items()}
            buffers = buffers or {
                key: torch.zeros_like(each, device="cpu") for key, each in state.items()
            }
            pauses["plain copy"].append(seconds(copy, args.device)[0])

            due.add(watch.clock.step + 1)
            pauses["stepwatch"].append(time_step()[1])
            started = time.perf_counter()
            while is_writing():
                taken, _ = time_step()
                steps["writing"] += [taken] * is_writing()
            writes.append(time.perf_counter() - started)

            peer = Path(folder, "peer")
            pauses["torch.save"].append(seconds(lambda: torch.save(state, peer), args.device)[0])  # noqa: B023
            peer.unlink()
            pause, written = seconds(lambda: dcp.async_save(state, checkpoint_id=peer), args.device)  # noqa: B023
            pauses["dcp.async_save"].append(pause)
            written.result()
            shutil.rmtree(peer)

    print(f"{sum(each.nbytes for each in state.values()) / 1e9:.2f} GB in {len(state)} tensors")
    medians = {name: statistics.median(values[1:]) for name, values in pauses.items()}
    for name, values in pauses.items():
        ratio = medians[name] / medians["plain copy"]
        print(
            f"{name:<15} {1000 * medians[name]:7.0f} ms ({1000 * min(values[1:]):.0f} to "
            f"{1000 * max(values[1:]):.0f})   {ratio:5.2f} times the copy"
        )
    print(f"stepwatch's first save: {1000 * pauses['stepwatch'][0]:.0f} ms")
    idle, writing = (statistics.median(each) for each in steps.values())
    print(
        f"a write takes about {statistics.median(writes):.1f} s, during which a step takes "
        f"{1000 * writing:.0f} ms instead of {1000 * idle:.0f} ms: {writing / idle:.2f} times"
    )
    return medians["stepwatch"] > TARGET * medians["plain copy"]


if __name__ == "__main__":
    sys.exit(main())
