"""The models and data of the faults. A model takes `inputs` and `labels`, and returns a loss."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.health import parts

BAD = 137
"""The index of the bad sample."""


def counting(count=1024):
    """Sequences that count upwards, with a few wrong tokens."""
    generator = torch.Generator().manual_seed(0)
    rows = (torch.randint(40, (count, 1), generator=generator) + torch.arange(13)) % 40
    noise = torch.randint(40, rows.shape, generator=generator)
    rows = torch.where(torch.rand(rows.shape, generator=generator) < 0.02, noise, rows)
    return [{"inputs": row[:-1].clone(), "labels": row[1:].clone()} for row in rows]


def lines(count=1024):
    """Points, and a noisy linear function of them."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 8, generator=generator)
    labels = inputs[:, :4] + 0.3 * torch.randn(count, 4, generator=generator)
    return [{"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]


def spoiled(data, **changes):
    data = list(data)
    data[BAD] = {**data[BAD], **{key: change(data[BAD][key]) for key, change in changes.items()}}
    return data


class Block(nn.Module):
    def __init__(self, width, *, norms_after, qk_norm):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self._norms_after, self._qk_norm = norms_after, qk_norm

    def attend(self, hidden):
        query, key, value = self.qkv(hidden).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self._qk_norm:
            query, key = (F.rms_norm(each, each.shape[-1:]) for each in (query, key))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, hidden):
        if self._norms_after:
            hidden = self.first(hidden + self.attend(hidden))
            return self.second(hidden + self.mlp(hidden))
        hidden = hidden + self.attend(self.first(hidden))
        return hidden + self.mlp(self.second(hidden))


class Transformer(nn.Module):
    def __init__(self, width=32, depth=2, *, norms_after=False, qk_norm=False):
        super().__init__()
        self.embed = nn.Embedding(parts.VOCABULARY, width)
        self.position = nn.Parameter(torch.zeros(parts.CONTEXT, width))
        blocks = (Block(width, norms_after=norms_after, qk_norm=qk_norm) for _ in range(depth))
        self.blocks, self.drop = nn.Sequential(*blocks), nn.Dropout(0.02)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, parts.VOCABULARY)

    def forward(self, inputs, labels):
        hidden = self.blocks(self.drop(self.embed(inputs) + self.position))
        return F.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), labels.flatten())


class FaultyDevice:
    """Flips one bit of one value on the last rank, in the first pass after `arm`."""

    def __init__(self, module, where, bit, place=None):
        self._where, self._bit, self._place, self._is_armed = where, bit, place, False
        module.register_forward_hook(self._after_forward)

    def arm(self):
        self._is_armed = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def _after_forward(self, module, inputs, output):
        is_armed, self._is_armed = self._is_armed, False
        if is_armed and self._where == "gradient":
            output.register_hook(self._flipped)
        elif is_armed:
            output.data.copy_(self._flipped(output.detach()))

    def _flipped(self, tensor):
        values = tensor.clone(memory_format=torch.contiguous_format)
        flat = values.view(-1)
        place = self._place
        if place is None:  # A value below 1, whose exponent's highest bit is clear.
            place = int((flat * (flat < 1)).argmax())
        flat.view(torch.int32)[place % len(flat)] ^= 1 << self._bit
        return values
