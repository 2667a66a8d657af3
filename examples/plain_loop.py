"""A plain PyTorch loop: `python examples/plain_loop.py`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
loader = DataLoader(TensorDataset(points[512:], labels[512:]), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with sw.Watch(model, optimizer, clip_norm=1.0) as watch:
    for x, y in watch.batches(loader, epochs=5):
        watch.backward(nn.functional.cross_entropy(model(x), y))
        watch.step()
    with watch.evaluating(), torch.no_grad():
        watch.log({"accuracy": (model(points[:512]).argmax(1) == labels[:512]).float().mean()})
