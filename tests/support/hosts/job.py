"""One small language-model job, described apart from any host."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, LENGTH, SAMPLES = 11, 6, 32
DTYPES = {"32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class TinyLM(nn.Module):
    """Its loss is a mean over samples, so it does not depend on how a batch is cut up."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.up = nn.Linear(8, 16)
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(16, 8)
        self.gain = nn.Parameter(torch.ones(1))  # Too small for every rank to get a shard.
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.down(self.drop(self.up(self.embed(input_ids)).tanh()))
        logits = self.head(hidden * self.gain).float()
        losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return {"loss": ((losses * attention_mask).sum(1) / attention_mask.sum(1)).mean()}


def dataset(size=SAMPLES):
    ids = torch.randint(VOCABULARY, (size, LENGTH), generator=torch.Generator().manual_seed(1))
    masks = [(torch.arange(LENGTH) <= index % 5).long() for index in range(size)]
    return [
        {"input_ids": row, "attention_mask": mask, "labels": (row + 1) % VOCABULARY}
        for row, mask in zip(ids, masks, strict=True)
    ]


class Noisy:
    def __init__(self):
        self._samples = dataset()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        shift = random.randrange(3) + np.random.randint(3) + int(torch.randint(3, ()))
        sample = self._samples[index]
        return {**sample, "input_ids": (sample["input_ids"] + shift) % VOCABULARY}


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def shard(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (world_size(),))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


@dataclass
class Job:
    """Every update takes 8 samples, so an epoch is 4 steps."""

    steps: int = 6
    accumulate: int = 1
    precision: str = "32"
    fused: bool = False
    clip: float | None = 1.5
    dropout: float = 0.0
    parallel: str | None = None
    compiled: bool = False
    evaluate_every: int | None = None
    log_every: int = 1
    shuffle: bool = False
    workers: int = 0
    noisy: bool = False
    """Whether the dataset has a random transform."""
    loader: str = "plain"
    seed: int | None = None

    def train_data(self):
        return Noisy() if self.noisy else dataset()

    def train_loader(self, batch_size=None):
        data, options = self.train_data(), {"num_workers": self.workers}
        if world_size() > 1:
            options["sampler"] = DistributedSampler(data, shuffle=self.shuffle)
        else:
            options["shuffle"] = self.shuffle
        if self.loader == "persistent":
            options["persistent_workers"] = True
        if self.loader == "seeded":
            options["generator"] = torch.Generator().manual_seed(3)
        cls = DataLoader
        if self.loader == "stateful":  # `make gpu-check` runs without it.
            from torchdata.stateful_dataloader import StatefulDataLoader as cls
        return cls(data, batch_size=batch_size or self.batch_size, **options)

    def evaluation_loader(self):
        sampler = DistributedSampler(dataset(), shuffle=False) if world_size() > 1 else None
        return DataLoader(dataset(), batch_size=self.batch_size, sampler=sampler)

    def scramble(self):
        """Give each rank generators of its own, and a resumed process others than the first."""
        if self.seed is not None:
            rank = dist.get_rank() if dist.is_initialized() else 0
            random.seed(self.seed + rank)
            np.random.seed(self.seed + rank)
            torch.manual_seed(rank)  # Another seed of torch's would ask for another run.
            torch.rand(self.seed)

    @property
    def batch_size(self):
        return 8 // self.accumulate // world_size()

    def optimizer(self, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=self.fused)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=1000.0) if self.precision == "fp16" else None
