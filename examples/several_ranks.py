"""A plain loop under DDP: `torchrun --nproc-per-node 2 examples/several_ranks.py`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepwatch as sw

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
points = torch.randn(4096, 16)
data = TensorDataset(points, (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long())
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))

model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with sw.Watch(model, optimizer, clip_norm=1.0, accumulate=2) as watch:
    for x, y in watch.batches(loader, epochs=3):
        watch.backward(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
        watch.step()

dist.destroy_process_group()
