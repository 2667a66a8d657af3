"""Flips single bits on one of two ranks, and counts those that `RerunGuard` finds.

Start it with torchrun. Each run has one flip, at another place of the same float32 tensor.
"""

import logging
import sys
import tempfile
from dataclasses import replace

import torch
import torch.distributed as dist

import stepwatch as sw
from benchmarks.causes.parts import FaultyDevice, Transformer
from benchmarks.health.trainers import Case, loop

BITS, PLACES, AT = (30, 27, 23, 20, 16, 12, 8, 4, 2, 1, 0), 8, 5
TRAINING = Case("", "loop", model=Transformer, ranks=2, steps=AT + 1)


def train(where=None, bit=0, place=0):
    """Return the ranks that an incident has named, if there is one, and the final weights."""
    weights = []

    def after_step(model, step, kept):
        weights[:] = [torch.nn.utils.parameters_to_vector(model.parameters())]
        if step == AT - 1 and where and not kept:
            kept.append(FaultyDevice(model.blocks[0].mlp[0], where, bit, 1_543 * place))
            kept[0].arm()

    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        case = replace(TRAINING, after_step=after_step, callbacks=lambda: [sw.RerunGuard(every=AT)])
        loop(case, folders[0], seed=0)
        dist.barrier()
        found = [each["evidence"] for each in sw.read_incidents(folders[0])]
        dist.barrier()
    return next((e["ranks"] for e in found if e.get("cause") == "hardware"), None), weights[0]


def main():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo")
    _, sound = train()
    lines = ["| Flipped in | Bit | Found | Rank named | Wrong rank | Missed, and applied |"]
    lines.append("|---" * 6 + "|")
    harmed = 0
    for where in ("activation", "gradient"):
        for bit in BITS:
            results = [train(where, bit, place) for place in range(PLACES)]
            found = [ranks for ranks, _ in results if ranks is not None]
            applied = sum(not torch.equal(weights, sound) for _, weights in results)
            harmed += applied * (bit >= 16)
            cells = where, bit, len(found), found.count([1]), found.count([0]), applied
            lines.append(f"| {' | '.join(map(str, cells))} |")
    if dist.get_rank() == 0:
        print(f"Of {PLACES} flips each:", *lines, sep="\n")
    dist.destroy_process_group()
    return bool(harmed)


if __name__ == "__main__":
    sys.exit(main())
