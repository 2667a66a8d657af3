"""Plain loops on two ranks. Each returns what one process gets on this rank's data."""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.monitors.truth import whole
from tests.support import toy


def train(run_dir, wrap=DistributedDataParallel, *, accumulate=2, in_batches=True, **options):
    model, twin = toy.Regressor(), toy.Regressor().double()
    wrapped, data = wrap(model), toy.batches(6, seed=dist.get_rank())
    monitor = sw.TrainingStateMonitor({"device_local_norm_format": "tensorboard"})
    _, watch = toy.watch(run_dir, wrapped, accumulate=accumulate, callbacks=[monitor], **options)
    expected = []
    with watch:
        for index, (x, y) in enumerate(watch.batches(data) if in_batches else data):
            if index % 2 == 0:
                twin.zero_grad()
                twin.load_state_dict({k: whole(v) for k, v in model.state_dict().items()})
            ((twin.net(x.double()) - y).square().mean() / accumulate).backward()
            watch.backward(wrapped(x, y))
            if accumulate == 2 or index % 2:
                watch.step()
            if index % 2:
                expected.append(toy.norm64(each.grad for each in twin.parameters()))
    return expected


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


if __name__ == "__main__":
    views = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    serve(
        {
            "scaler": partial(train, scaler=torch.amp.GradScaler("cpu"), sinks=[sw.TensorBoard()]),
            "bucket views": partial(train, wrap=views),
            "own loop": partial(train, in_batches=False),
            "compiled": partial(train, wrap=compiled),
            "fsdp2": partial(train, wrap=sharded, in_batches=False),
            "reduces twice": partial(train, accumulate=1),
        }
    )
