"""A loop that resumes, with Fabric: `python examples/fabric_loop.py`."""

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
loader = DataLoader(TensorDataset(points, labels), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

fabric = Fabric(precision="bf16-mixed")
fabric.launch()
model, optimizer = fabric.setup(model, optimizer)
loader = fabric.setup_dataloaders(loader)

with sw.Watch(model, optimizer, fabric=fabric, callbacks=[sw.CheckpointSaver()]) as watch:
    for x, y in watch.batches(loader, epochs=3):
        watch.backward(nn.functional.cross_entropy(model(x), y))
        watch.step()
