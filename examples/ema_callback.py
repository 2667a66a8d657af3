"""A callback that keeps an exponential moving average (EMA) of the weights.

    python examples/ema_callback.py

It trains for a few seconds and writes the average to runs/ema_callback/artifacts/ema.pt. Kill it
and run it again, and it resumes. To train from scratch, delete runs/ema_callback.
"""

import torch
from torch import nn

import stepwatch as sw


class EMA(sw.Callback):
    """Averages the parameters after every update, and writes the average when training finishes.

    It needs whole parameters on each rank, as on one device or under DDP.
    """

    decay: float = 0.99
    """The share of the old average that each update keeps."""

    filename: str = "ema.pt"
    """The name in `artifacts/` of the result, a `state_dict` for the model."""

    def __post_init__(self):
        if not 0 <= self.decay < 1:
            raise sw.ConfigError(f"decay must be at least 0 and below 1, not {self.decay}")
        self.average = {}

    def on_start(self, run):
        # After a resume, `load_state_dict` has already run, and its tensors are on the CPU.
        # The average is float32, because half precision would round small updates away.
        for name, parameter in run.model.named_parameters():
            first = self.average.get(name, parameter.detach())
            self.average[name] = first.to(parameter.device, torch.float32, copy=True)

    def on_after_update(self, run):  # Not called for a skipped step.
        for name, parameter in run.model.named_parameters():
            self.average[name].lerp_(parameter.detach().float(), 1 - self.decay)

    def on_finish(self, run):
        if run.rank != 0 or not run.is_training:
            return
        # Buffers keep their latest values, and a tied parameter is averaged under all its names.
        averages = {p: self.average[name] for name, p in run.model.named_parameters()}
        weights = run.model.state_dict()
        for name, parameter in run.model.named_parameters(remove_duplicate=False):
            weights[name] = averages[parameter]
        with run.artifacts.creating(self.filename) as path:
            torch.save(weights, path)

    def state_dict(self):
        # Checkpoints store this. It contains tensors, so a rollback restores it too.
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


if __name__ == "__main__":
    torch.manual_seed(0)
    points = torch.randn(2048, 2)
    labels = (points.norm(dim=1) < 1.2).long()
    data = torch.utils.data.TensorDataset(points, labels)
    loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    callbacks = [EMA(decay=0.95), sw.CheckpointSaver(save_interval=100), sw.Rollback(every=50)]
    with sw.Watch(model, optimizer, clip_norm=1.0, callbacks=callbacks) as watch:
        for x, y in watch.batches(loader, epochs=10):
            watch.backward(nn.functional.cross_entropy(model(x), y))
            watch.step()

    print(f"loss of the last weights: {nn.functional.cross_entropy(model(points), labels):.4f}")
    model.load_state_dict(torch.load(watch.run_dir / "artifacts" / "ema.pt"))
    print(f"loss of the average:      {nn.functional.cross_entropy(model(points), labels):.4f}")
