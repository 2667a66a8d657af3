"""Small models, data and loops that the tests share."""

import hashlib
import json
import math

import torch
from torch import nn

import stepwatch as sw


class Regressor(nn.Module):
    def __init__(self, dropout=0.0, depth=1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(8, 8), nn.Tanh())]
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), *hidden, nn.Linear(8, 1)
        )

    def forward(self, x, y):
        return nn.functional.mse_loss(self.net(x).float(), y)


def batches(count, size=4, seed=1):
    generator = torch.Generator().manual_seed(seed)
    xs = torch.randn(count, size, 4, generator=generator)
    return [(x, 3 * x.sum(1, keepdim=True)) for x in xs]


def watch(run_dir, model=None, optimizer=None, **options):
    model = Regressor() if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    return model, sw.Watch(model, optimizer, run_dir=run_dir, **{"sinks": [], **options})


def train(run_dir, steps=6, *, data=None, epochs=None, model=None, state=None, **options):
    """Run a plain loop to its end, and return its closed Watch."""
    model, watched = watch(run_dir, model, **options)
    if state is not None:
        watched.load_state_dict(state)
    totals = {"epochs": epochs} if epochs else {"steps": steps}
    with watched:
        for batch in watched.batches(batches(12) if data is None else data, **totals):
            watched.backward(model(*batch))
            watched.step()
    return watched


def series(run_dir, key):
    return {row["step"]: row[key] for row in sw.read_metrics(run_dir) if key in row}


def values(run_dir, key):
    return list(series(run_dir, key).values())


def manifest(run_dir):
    return json.loads((run_dir / "run.json").read_text())


def norm64(tensors):
    """The L2 norm in float64, without any of torch's norm functions."""
    wide = (
        t.detach().to_dense().to(torch.complex128 if t.is_complex() else float) for t in tensors
    )
    return math.sqrt(sum(float((each.abs() ** 2).sum()) for each in wide))


def digest(model):
    """Of this rank's part of the weights, or of a list of tensors."""
    tensors = model if isinstance(model, list) else model.parameters()
    owned = (getattr(each, "ds_tensor", each) for each in tensors)
    shards = (getattr(each, "_local_tensor", each).detach().float() for each in owned)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in shards)).hexdigest()


def checkpoints(run_dir):
    folder = run_dir / "checkpoints"
    return sorted(each.name for each in folder.glob("[!.]*") if not each.is_symlink())


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def count_norm_passes(monkeypatch):
    """Return a list that grows with each pass over the gradients. An activation comes alone."""
    passes, norm = [], torch._foreach_norm

    def counting(tensors, *args, **kwargs):
        passes.extend([1] * (len(tensors) > 1))
        return norm(tensors, *args, **kwargs)

    monkeypatch.setattr(torch, "_foreach_norm", counting)
    return passes
