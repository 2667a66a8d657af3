"""The models and data of the cases. Every model takes `inputs` and `labels`, and returns a loss."""

import functools
import pydoc_data.topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset, get_worker_info

WIDTH, CONTEXT, VOCABULARY, CLASSES = 24, 12, 128, 4


@functools.cache
def text(count=4096, start=0):
    codes = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore")))
    rows = codes[start * (CONTEXT + 1) :].unfold(0, CONTEXT + 1, CONTEXT + 1)[:count]
    return [{"inputs": row[:-1].clone(), "labels": row[1:].clone()} for row in rows]


def points(count=4096, *, seed=0, wrong_share=0.0):
    """Points whose class is their quadrant, unless their label is a wrong one."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, generator=generator)
    labels = (inputs[:, 0] > 0) * 2 + (inputs[:, 1] > 0)
    is_wrong = torch.rand(count, generator=generator) < wrong_share
    labels = torch.where(is_wrong, torch.randint(CLASSES, (count,), generator=generator), labels)
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


class Stream(IterableDataset):
    def __init__(self, *, is_split):
        self._samples, self._is_split = text(), is_split

    def __iter__(self):
        worker = get_worker_info()
        is_split = self._is_split and worker
        return iter(self._samples[worker.id :: worker.num_workers] if is_split else self._samples)


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        query, key, value = self.qkv(self.norm(hidden)).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return hidden + self.drop(self.out(F.gelu(mixed)))


class LanguageModel(nn.Module):
    def __init__(self, dropout=0.1, reentrant=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self._reentrant = reentrant

    def forward(self, inputs, labels):
        hidden = self.embed(inputs)
        for block in self.blocks:
            if self._reentrant is None:
                hidden = block(hidden)
            else:
                hidden = checkpoint(block, hidden, use_reentrant=self._reentrant)
        losses = F.cross_entropy(self.head(hidden).float().mT, labels, reduction="sum")
        return losses / (labels != -100).sum().clamp(min=1)


class Classifier(nn.Module):
    def __init__(self, *middle, loss=F.cross_entropy, width=32):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, width), *(middle or [nn.ReLU()]))
        self.head, self._loss = nn.Linear(width, CLASSES), loss

    def forward(self, inputs, labels):
        inputs = inputs.to(self.head.weight.dtype)
        return self._loss(self.head(self.body(inputs)).float(), labels)


class Adapter(nn.Module):
    def __init__(self, base, *, down_starts_at_zero=False):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(base.in_features, 4) * 0.2 * (not down_starts_at_zero))
        self.up = nn.Parameter(torch.zeros(4, base.out_features))

    def forward(self, hidden):
        return self.base(hidden) + hidden @ self.down @ self.up


def with_adapters(**options):
    model = LanguageModel().requires_grad_(False)
    for block in model.blocks:
        block.out = Adapter(block.out, **options)
    model.head = Adapter(model.head, **options)
    return model


class Experts(nn.Module):
    """The router all but never chooses the last ones."""

    def __init__(self, width=32):
        super().__init__()
        self.router = nn.Linear(width, 8)
        self.router.bias.data[5:] = -6
        self.members = nn.ModuleList(nn.Linear(width, width) for _ in range(8))

    def forward(self, hidden):
        weight, choice = self.router(hidden).softmax(-1).max(-1)
        result = torch.zeros_like(hidden)
        for index in choice.unique().tolist():
            rows = choice == index
            result[rows] = self.members[index](hidden[rows]) * weight[rows, None]
        return result.relu()


def changed(model, change):
    change(model)
    return model
