import copy

import torch
from torch import nn

import stepwatch as sw


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))


def data(count=10):
    generator = torch.Generator().manual_seed(1)
    return list(torch.randn(count, 4, 16, generator=generator))


def train(run_dir, recipe, steps=6, *, model=None, callbacks=(), batches=None, lr=0.01, **options):
    model = network() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.1)
    compression = [sw.Compression(recipe)] if recipe else []
    watch = sw.Watch(
        model, optimizer, callbacks=[*compression, *callbacks], run_dir=run_dir, sinks=[], **options
    )
    with watch:
        for batch in watch.batches(data() if batches is None else batches, steps=steps):
            watch.backward((model(batch) - 1).square().mean())
            watch.step()
    return model


def whole(tensor):
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.dequantize() if hasattr(tensor, "qdata") else tensor


def zeros(tensor):
    return int((whole(tensor) == 0).sum())


def same(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(type(a) is type(b) and torch.equal(whole(a), whole(b)) for a, b in pairs)


class Seen(sw.Callback):
    """Keeps what `look(run)` gives at each step's end."""

    critical = True

    def __init__(self, look):
        self._look, self.values = look, []

    def on_step_end(self, run):
        self.values.append(copy.deepcopy(self._look(run)))


def both():
    """Pruning from step 1 to 5, then quantization from step 7."""
    return [
        sw.MagnitudePruningModifier(0.75, targets=["up", "down"], end=5),
        sw.QuantizationModifier(targets=["up", "down"], start=6),
    ]
