"""A plain loop under DDP: `torchrun --nproc-per-node 2 examples/several_ranks.py`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepwatch as sw

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
store, rank, world_size = next(dist.rendezvous("env://"))
# Forgets the ranks that torchrun has killed. Nodes count their restarts apart, so only on one.
if os.environ.get("GROUP_WORLD_SIZE") == "1":
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
backend = "nccl" if device.type == "cuda" else "gloo"
dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)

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
