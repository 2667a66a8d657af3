"""Two optimizers that step in turn: `python examples/gan.py`."""

import torch
from torch import nn
from torch.nn.functional import softplus

import stepwatch as sw

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(2 + 0.3 * torch.randn(4096, 2), batch_size=64)
critic = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
models = nn.ModuleDict({"critic": critic, "generator": generator})
for_critic, for_generator = (torch.optim.Adam(m.parameters(), 2e-3) for m in models.values())

with sw.Watch(models, [for_critic, for_generator], objective="adversarial") as watch:
    for real in watch.batches(loader, epochs=4):
        fake = generator(torch.randn(len(real), 4))
        loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        watch.backward(loss, optimizer=for_critic)
        watch.step(optimizer=for_critic)
        watch.backward(softplus(-critic(fake)).mean(), optimizer=for_generator)
        watch.step(optimizer=for_generator)
