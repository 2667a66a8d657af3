"""Runs cases in one process, or on each rank: `FOLDER SEED NAME...`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.health.cases import CASES
from benchmarks.health.trainers import TRAINERS

if __name__ == "__main__":
    folder, seed, *names = sys.argv[1:]
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in names:
        TRAINERS[CASES[name].trainer](CASES[name], Path(folder, name), int(seed))
