"""Composer on a made-up task. Kill it and start it again: it goes on where it was."""

import torch
from composer import Trainer
from composer.algorithms import GradientClipping
from composer.models import ComposerClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw


def loader(size, **options):
    points = torch.randn(size, 2)
    return DataLoader(TensorDataset(points, (points.square().sum(1) < 1.4).long()), 64, **options)


torch.manual_seed(0)
model = ComposerClassifier(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)), 2)
trainer = Trainer(
    model=model,
    train_dataloader=loader(2048, shuffle=True),
    eval_dataloader=loader(512),
    optimizers=torch.optim.Adam(model.parameters(), 0.05),
    algorithms=[GradientClipping("norm", 1.0)],
    max_duration="3ep",
    seed=0,
)

sw.attach(trainer, callbacks=[sw.CheckpointSaver(), sw.Preemption()])
trainer.fit()
