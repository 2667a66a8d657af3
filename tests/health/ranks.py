"""Scenarios for three ranks."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.support import toy


def train(run_dir, model, *, seed=None, steps=12, each_step=None, shows_batches=True, **options):
    _, watch = toy.watch(run_dir, model, **options)
    data = toy.batches(steps, seed=dist.get_rank() if seed is None else seed)
    with watch:
        for batch in watch.batches(data) if shows_batches else data:
            watch.backward(model(*batch))
            watch.step()
            if each_step:
                each_step(watch.clock.step)


def same_data(run_dir, *, shows_batches):
    model = DistributedDataParallel(toy.Regressor(dropout=0.5 * shows_batches))
    torch.manual_seed(dist.get_rank())
    train(run_dir, model, seed=dist.get_rank() % 2, shows_batches=shows_batches)


def flipped_bit(run_dir):
    model = toy.Regressor()
    model.still = nn.Parameter(torch.ones(3))  # Nothing rounds its flipped bit away.
    model.register_forward_hook(lambda _, __, loss: loss + 1e-20 * model.still.sum())

    def flip(step):
        if (step, dist.get_rank()) == (20, 2):
            model.still.data.view(torch.int32)[1] ^= 1

    train(run_dir, DistributedDataParallel(model), steps=135, each_step=flip)


def majority(run_dir):
    model = toy.Regressor()
    optimizer = torch.optim.Adam(model.parameters())

    def nudge(step):
        if (step, dist.get_rank()) == (3, 0):
            model.net[0].bias.data[0] += 0.5
            optimizer.state[model.net[0].bias]["exp_avg"][0] += 0.5

    options = {"optimizer": optimizer, "callbacks": [sw.RerunGuard(on_drift="majority")]}
    train(run_dir, DistributedDataParallel(model), steps=14, each_step=nudge, **options)
    (run_dir / f"bias{dist.get_rank()}").write_text(str(model.net[0].bias.tolist()))


def experts(run_dir):
    model = toy.Regressor(seed=dist.get_rank())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["net.0.weight"])
    train(run_dir, DistributedDataParallel(model))


def reduced_by_hand(run_dir):
    model = toy.Regressor()
    model.net[0] = toy.Regressor(seed=dist.get_rank()).net[0]
    for parameter in model.net[-1].parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad))
    train(run_dir, model)


def sharded(run_dir):
    train(run_dir, fully_shard(toy.Regressor(), mesh=dist.init_device_mesh("cpu", (3,))))


def sharded_replicas(run_dir):
    mesh = dist.init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(toy.Regressor(), mesh=mesh)

    def nudge(step):
        if (step, dist.get_rank()) == (3, 1):
            model.net[0].bias.data.to_local()[0] += 0.5

    train(run_dir, model, each_step=nudge)


def eval_mode_on_one_rank(run_dir):
    model = DistributedDataParallel(toy.Regressor(dropout=0.5))
    train(run_dir, model, each_step=lambda step: model.train(dist.get_rank() != 1))


if __name__ == "__main__":
    plain = (
        flipped_bit,
        majority,
        experts,
        reduced_by_hand,
        sharded,
        sharded_replicas,
        eval_mode_on_one_rank,
    )
    serve(
        {
            "same_batches": partial(same_data, shows_batches=True),
            "same_losses": partial(same_data, shows_batches=False),
            **{each.__name__: each for each in plain},
        }
    )
