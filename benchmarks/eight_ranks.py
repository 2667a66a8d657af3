"""Trains under FSDP2 on 8 gloo ranks, kills one, and resumes on 4. One process is the reference."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepwatch as sw
from stepwatch.demo.model import VOCABULARY, ByteTransformer

STEPS, SAVE_EVERY, KILLED_AFTER, BATCH, TOLERANCE = 30, 10, 15, 16, 1e-4


class Kill(sw.Callback):
    def on_start(self, run):
        self.is_saved = False

    def on_checkpoint(self, run, checkpoint):
        self.is_saved = True

    def on_step_end(self, run):
        if run.world_size == 8 and run.rank == 5 and self.is_saved and run.step >= KILLED_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)


def train(run_dir):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = ByteTransformer(layers=1, width=32, context=16)
    text = torch.randint(VOCABULARY, (BATCH * 40, 17))
    data, ranks = TensorDataset(text[:, :-1], text[:, 1:]), dist.get_world_size()
    for module in (*model.blocks, model) if ranks > 1 else ():
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (ranks,)))
    loader = DataLoader(data, BATCH // ranks, sampler=DistributedSampler(data))
    optimizer = torch.optim.AdamW(model.parameters())
    callbacks = [sw.CheckpointSaver(save_interval=SAVE_EVERY), Kill()]
    with sw.Watch(model, optimizer, clip_norm=1.0, callbacks=callbacks, run_dir=run_dir) as watch:
        for batch in watch.batches(loader, steps=STEPS):
            watch.backward(model(*batch))
            watch.step()
    dist.destroy_process_group()


def launch(run_dir, ranks):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
    ]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, __file__, run_dir]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        broken, whole = Path(folder, "broken"), Path(folder, "whole")
        assert "SIGKILL" in (first := launch(broken, 8)).stderr, first.stderr[-4000:]
        for done in (launch(whole, 1), resumed := launch(broken, 4)):
            assert done.returncode == 0, done.stderr[-4000:]
        print(next(line for line in resumed.stderr.splitlines() if "resuming" in line))
        pairs = list(zip(sw.read_metrics(broken), sw.read_metrics(whole), strict=True))
    worst = {
        key: max(abs(ours[key] / theirs[key] - 1) for ours, theirs in pairs)
        for key in ("train/loss", "grad/norm", "train/samples")
    }
    print(f"The largest relative differences from one process, in {len(pairs)} steps: {worst}")
    sys.exit(max(worst.values()) > TOLERANCE or len(pairs) != STEPS)


if __name__ == "__main__":
    train(sys.argv[1]) if "RANK" in os.environ else main()
