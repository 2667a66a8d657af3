"""Two pipeline stages: `torchrun --nproc-per-node 2 examples/pipeline.py`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
loader = DataLoader(TensorDataset(points, labels), batch_size=32)

dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Linear(128, 2) if rank else nn.Sequential(nn.Linear(16, 128), nn.ReLU())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
stage = PipelineStage(model, rank, 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.cross_entropy)

with sw.Watch(model, optimizer, clip_norm=1.0, callbacks=[sw.CheckpointSaver()]) as watch:
    for x, y in watch.batches(loader, epochs=2):
        if rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=y)
        watch.step()
dist.destroy_process_group()
