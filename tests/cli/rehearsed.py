"""A user's script for `stepwatch rehearse`. Its argument names its fault, if it has one."""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepwatch as sw

fault = sys.argv[1]
torch.manual_seed(os.getpid() if fault == "unseeded" else 0)
model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
data, sampler = TensorDataset(torch.randn(24, 4)), None
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, sampler = torch.nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
noise = torch.Generator().manual_seed(0) if fault == "own_generator" else None
with sw.Watch(
    model,
    torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    callbacks=[sw.CheckpointSaver("saved")],
    sinks=[sw.CSV()],
    run_dir="real",
) as watch:
    for epoch in range(watch.clock.epoch, 100):
        for (x,) in watch.batches(DataLoader(data, 4, not sampler, sampler), epochs=epoch + 1):
            watch.backward((model(x) - torch.randn(1, generator=noise)).square().mean())
            watch.step()
Path("final.pt").touch()
