"""A loop that resumes, with Accelerate: `accelerate launch examples/accelerate_loop.py`."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
loader = DataLoader(TensorDataset(points, labels), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with sw.Watch(model, optimizer, accelerator=accelerator, callbacks=[sw.CheckpointSaver()]) as watch:
    for x, y in watch.batches(loader, epochs=3):
        watch.backward(nn.functional.cross_entropy(model(x), y))
        watch.step()
