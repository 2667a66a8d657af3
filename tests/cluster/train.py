"""The recipe's `train.py`. Files in its run folder tell it when to hang and when to finish."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import toy

run_dir = Path(f"run{os.environ.get('SLURM_ARRAY_TASK_ID', '')}")
launch = int(os.environ.get("SLURM_RESTART_COUNT", 0))
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.Regressor())
hangs = Path("hangs").read_text().split() if Path("hangs").exists() else []
_, watch = toy.watch(run_dir, model, config="stepwatch.yaml", defaults=False)
with watch:
    last = watch.clock.step + 3 if launch and not hangs[launch:] else 10_000
    for batch in watch.batches(toy.batches(10_000)):
        watch.backward(model(*batch))
        watch.step()
        if hangs[launch:] and watch.clock.step == int(hangs[launch]):
            time.sleep(600)
        if watch.clock.step >= 2:
            (run_dir / "training").touch()
        if watch.clock.step == last:
            break
        time.sleep(0.2)
dist.destroy_process_group()
