"""Runs faults in one process, or on each rank: `FOLDER TRAINER SEED [NAME...]`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.causes.faults import FAULTS

if __name__ == "__main__":
    folder, trainer, seed, *names = sys.argv[1:]
    torch.set_num_threads(1)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        dist.init_process_group("gloo")
    for name in names or FAULTS:
        FAULTS[name].run(trainer, ranks, Path(folder, name), int(seed))
