"""A Lightning module: `python examples/lightning_trainer.py`."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


pl.seed_everything(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
training = DataLoader(TensorDataset(points[512:], labels[512:]), batch_size=64, shuffle=True)
validation = DataLoader(TensorDataset(points[:512], labels[:512]), batch_size=64)

trainer = pl.Trainer(max_epochs=5, gradient_clip_val=1.0, default_root_dir="runs/lightning_logs")
sw.attach(trainer, config=Path(__file__).with_name("stepwatch.yaml"))
trainer.fit(Classifier(), training, validation)
