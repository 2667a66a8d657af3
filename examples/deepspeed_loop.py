"""ZeRO 2 with checkpoints: `torchrun --nproc-per-node 2 examples/deepspeed_loop.py`."""

import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points[:, :8].norm(dim=1) > points[:, 8:].norm(dim=1)).long()
model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

# On CPUs, DeepSpeed would compile an all-reduce of its own.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000},
}
engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
data = TensorDataset(points.to(engine.device), labels.to(engine.device))
loader = DataLoader(data, batch_size=32, sampler=torch.utils.data.DistributedSampler(data))

with sw.Watch(engine, optimizer, callbacks=[sw.CheckpointSaver()]) as watch:
    for x, y in watch.batches(loader, epochs=3):
        watch.backward(nn.functional.cross_entropy(engine(x), y))
        watch.step()
