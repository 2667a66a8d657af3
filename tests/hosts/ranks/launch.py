"""Runs a module's scenarios on real gloo ranks, in one launch since starting them is slow."""

import gc
import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import _utils as loader_internals

from tests.support.processes import torchrun


def serve(scenarios):
    """In a worker: run each `scenario(run_dir)`, and store what it returns on this rank."""
    folder = Path(sys.argv[1])
    # On Python 3.11 a fork can hang if a thread of gloo's is entering Python, as one does after
    # the broadcast that Accelerate makes just before it forks the loader's workers.
    if os.environ["WORLD_SIZE"] != "1":
        os.register_at_fork(before=lambda: time.sleep(0.05))
    # A loader that an earlier scenario left to the garbage collector waits this long per worker.
    loader_internals.MP_STATUS_CHECK_INTERVAL = 0.1
    dist.init_process_group("gloo")
    for name, scenario in scenarios.items():
        try:
            result = scenario(folder / name)
        except Exception:
            sys.exit(f"{name} failed on rank {dist.get_rank()}:\n{traceback.format_exc()}")
        (folder / f"{name}.{dist.get_rank()}.json").write_text(json.dumps(result))
        if name == next(iter(scenarios)):
            gc.freeze()  # The trainer is imported by now.
    dist.barrier()
    dist.destroy_process_group()


class Launch:
    def __init__(self, folder, module, *arguments, ranks=2):
        self.folder, self._ranks = folder, ranks
        torchrun("-m", module, folder, *arguments, ranks=ranks, cwd=folder)

    def results(self, name):
        paths = (self.folder / f"{name}.{rank}.json" for rank in range(self._ranks))
        return [json.loads(path.read_text()) for path in paths]
