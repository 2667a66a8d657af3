"""The plain loop under each way of spreading a model, on two ranks or four."""

import contextlib
import ctypes
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import stepwatch as sw
from stepwatch.backends.torch.ranks import TorchRanks
from tests.engine import late
from tests.hosts.ranks.launch import serve
from tests.support import toy, waits
from tests.support.hosts import loop
from tests.support.hosts.job import Job, TinyLM, dataset, shard

CPU = torch.device("cpu")


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def tensor_parallel(model):
    """DTensors beside plain tensors, and `down.bias` replicated. Returns the data's share too."""
    return split_layers(model, init_device_mesh("cpu", (2,))), 0, 1


def fsdp1(model, **options):
    policy = CustomPolicy(lambda module: module is model.up or module is model.down)
    wrapped = FullyShardedDataParallel(model, device_id=CPU, auto_wrap_policy=policy, **options)
    return wrapped, dist.get_rank(), dist.get_world_size()


def partly_sharded(model):
    """`gain` stays a plain tensor, whose gradient the user reduces."""
    model.gain.register_hook(lambda grad: dist.nn.functional.all_reduce(grad) / 2)
    return (
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), ignored_params={model.gain}),
        dist.get_rank(),
        2,
    )


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def replicated_and_sharded(model):
    return shard(model, grid("replicate", "shard")), dist.get_rank(), 4


def sharded_and_split(model):
    """Some gradients on the whole mesh, and some on its data dimension only."""
    mesh = grid("data", "tensor")
    return (
        shard(split_layers(model, mesh["tensor"]), mesh["data"]),
        mesh["data"].get_local_rank(),
        2,
    )


def hybrid_fsdp1(model):
    mesh = grid("replicate", "shard")
    strategy = ShardingStrategy.HYBRID_SHARD
    return fsdp1(model, sharding_strategy=strategy, device_mesh=mesh, use_orig_params=True)


def train(layout, run_dir):
    job = Job(accumulate=2)
    model, share, shares = layout(TinyLM())
    optimizer, scheduler = job.optimizer(model)
    loader = DataLoader(dataset()[share::shares], 4 // shares)
    options = {"scheduler": scheduler, "clip_norm": job.clip, "callbacks": [sw.GradMonitor(True)]}
    with toy.watch(run_dir, model, optimizer, accumulate=2, **options)[1] as watch:
        for batch in watch.batches(loader, steps=job.steps):
            watch.backward(model(**batch)["loss"])
            watch.step()


def partial_gradient(run_dir):
    """As sequence parallelism leaves them: the gradient is the sum of the ranks' tensors."""
    mesh = init_device_mesh("cpu", (2,))
    weight = torch.nn.Parameter(distribute_tensor(torch.zeros(2), mesh, [Replicate()]))
    with toy.watch(run_dir, torch.nn.ParameterList([weight]))[1] as watch:
        local = torch.tensor([[4.0, -1.0], [-1.0, 5.0]][dist.get_rank()])
        weight.grad = DTensor.from_local(local, mesh, [Partial()])
        watch.step()


def stream_with_remainder(run_dir):
    model = DistributedDataParallel(toy.Regressor())
    toy.train(
        run_dir,
        data=iter(toy.batches(5, seed=dist.get_rank())),
        epochs=1,
        model=model,
        accumulate=3,
    )
    return [each.tolist() for each in model.parameters()]


def lightning_tensor_parallel(run_dir):
    from tests.support.hosts import lightning

    class Split(lightning.Model):
        def configure_model(self):
            split_layers(self, self.device_mesh["tensor_parallel"])

        def train_dataloader(self):
            return DataLoader(dataset(), batch_size=8)

    job = Job(clip=None)  # torch cannot clip DTensors beside plain tensors.
    strategy = lightning.ModelParallelStrategy(1, 2)
    trainer = lightning.trainer_for(job, ".", strategy=strategy, use_distributed_sampler=False)
    sw.attach(trainer, callbacks=[sw.GradMonitor(True)], run_dir=run_dir)
    trainer.fit(lightning.model_for(job, Split))


def entries_into_python(run_dir):
    """How often a thread of gloo's enters Python: each time makes a new, numbered thread state."""
    api = ctypes.pythonapi
    api.PyThreadState_Get.restype, api.PyThreadState_GetID.argtypes = (
        ctypes.c_void_p,
        [ctypes.c_void_p],
    )

    def count(collective):
        def next_number():
            with ThreadPoolExecutor() as pool:
                return pool.submit(
                    lambda: api.PyThreadState_GetID(api.PyThreadState_Get())
                ).result()

        time.sleep(0.2)
        before = next_number()
        for size in range(1, 300):
            collective(size)
        return next_number() - before - 1

    ranks = TorchRanks(TinyLM(), CPU)

    def ours(size):
        ranks.sum([1.0] * size), ranks.start_max([1.0] * size)(), ranks.gather("x" * size)

    return count(ours), count(lambda n: dist.all_reduce(torch.ones(n)))


def late_under_ddp(run_dir):
    return late.both_ways(loop, run_dir, parallel="ddp")


def late_under_fsdp2(run_dir):
    return late.both_ways(loop, run_dir, parallel="fsdp2", accumulate=1)


def crash_after_a_late_nan(run_dir):
    model, data = DistributedDataParallel(toy.Regressor()), toy.batches(12, seed=dist.get_rank())
    data[7][0][0] = math.nan if dist.get_rank() else 0
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    _, watch = toy.watch(run_dir, model, optimizer, callbacks=[sw.NonFiniteGuard()], defaults=False)
    with waits.running_ahead(), contextlib.suppress(ZeroDivisionError), watch:
        for batch in watch.batches(data):
            watch.backward(model(*batch))
            watch.step()
            1 / (8 - watch.clock.step)


def gradient_held(run_dir):
    """The share of the whole gradient on this rank, after the first of two micro-batches."""
    shares = []
    for defers in (None, True):
        model = torch.nn.Linear(16, 16, bias=False)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        (weight,) = model._get_fsdp_state()._fsdp_param_group.fsdp_params
        options = {"accumulate": 2, "defer_reduction": defers, "resume": False}
        with toy.watch(run_dir, model, **options)[1] as watch:
            for index, batch in enumerate(watch.batches([torch.ones(2, 16)] * 2)):
                watch.backward(model(batch).sum())
                held = weight.sharded_param.grad, weight.unsharded_param.grad
                sizes = [getattr(e, "_local_tensor", e).numel() for e in held if e is not None]
                shares += [sum(sizes) / 256] * (not index)
                watch.step()
    return shares


def collectives(run_dir):
    ranks = TorchRanks(TinyLM(), CPU)
    sizes = [(None, None), (0, None), (3, 54), (55, 1), (1, 5000), (200, 900)]
    messages = [None if (size := pair[ranks.rank]) is None else "x" * size for pair in sizes]
    gathered = [{r: len(e) for r, e in ranks.gather(each).items()} for each in messages]
    return gathered, ranks.start_max([ranks.rank, -ranks.rank, -math.inf])()


def refusal(start):
    try:
        start()
    except sw.StepwatchError as error:
        return str(error)
    return None


def different_models(run_dir):
    return refusal(lambda: toy.train(run_dir, model=toy.Regressor(depth=dist.get_rank() + 1)))


def unusable_folder(run_dir):
    return refusal(lambda: toy.train(os.devnull))


def incidents(run_dir):
    class Reporter(sw.Callback):
        def on_step_end(self, run):
            if run.step == 2 - run.rank:
                run.report("straggler", f"from rank {run.rank}")

    toy.train(run_dir, 2, model=DistributedDataParallel(toy.Regressor()), callbacks=[Reporter()])


LAYOUTS = {
    2: {
        "tensor_parallel": tensor_parallel,
        "fsdp1": partial(fsdp1, use_orig_params=True),
        "fsdp1_unsharded": partial(
            fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD
        ),
        "fsdp1_flat": fsdp1,
        "partly_sharded": partly_sharded,
    },
    4: {each.__name__: each for each in (replicated_and_sharded, sharded_and_split, hybrid_fsdp1)},
}

if __name__ == "__main__":
    import torch.distributed.nn

    ranks = int(os.environ["WORLD_SIZE"])
    others = (
        entries_into_python,
        late_under_ddp,
        late_under_fsdp2,
        crash_after_a_late_nan,
        gradient_held,
        collectives,
        partial_gradient,
        stream_with_remainder,
        different_models,
        unusable_folder,
        incidents,
        lightning_tensor_parallel,
    )
    scenarios = {name: partial(train, layout) for name, layout in LAYOUTS[ranks].items()}
    serve(scenarios | {each.__name__: each for each in others if ranks == 2})
