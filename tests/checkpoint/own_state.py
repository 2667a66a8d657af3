"""Runs on two ranks whose state differs. Each crashes and resumes, beside an unbroken twin."""

import contextlib
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import stepwatch as sw
from tests.checkpoint.test_settings import Samples
from tests.hosts.ranks.launch import serve
from tests.support import toy
from tests.support.crashes import CrashError, saving
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job, world_size


class ShardedMomentum(torch.optim.Optimizer):
    """Each rank updates every other parameter, and has the momentum of only those."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if index % 2 == dist.get_rank():
                momentum = self.state[parameter].setdefault("m", torch.zeros_like(parameter))
                parameter.sub_(momentum.lerp_(parameter.grad, 0.3), alpha=0.05)
            dist.broadcast(parameter, index % 2)
        return loss


def zero(parameters):
    return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, lr=0.05)


OPTIMIZERS = {"sharded_optimizer": ShardedMomentum, "zero": zero}


def kinds(host):
    """Accelerate cannot prepare a `ZeroRedundancyOptimizer`, with or without stepwatch."""
    return ["expert", "sharded_optimizer", *["zero"] * (host != "huggingface")]


def job_with(kind, **options):
    def build(model):
        optimizer = OPTIMIZERS[kind](model.parameters())
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    job = Job(parallel="ddp", seed=1, clip=None, **options)
    if kind in OPTIMIZERS:
        job.optimizer = build
    return job


def train(host, kind, run_dir, crashes_after=None):
    model = host.Model()
    if kind == "expert":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["up.bias"])
        model.up.bias.data += dist.get_rank()
    host.run(job_with(kind), run_dir, model=model, callbacks=saving(3, crashes_after))
    return toy.digest(model)


class Cursor:
    def __init__(self):
        self.position, self.totals = 1000 * dist.get_rank(), torch.zeros(2)

    def advance(self):
        self.position += 4
        self.totals += self.position

    def state_dict(self):
        return {"position": self.position, "totals": self.totals}

    def load_state_dict(self, state):
        self.position, self.totals = state["position"], state["totals"]


def with_cursor(run_dir, crashes_after=None):
    cursor, model = Cursor(), DistributedDataParallel(toy.Regressor())
    options = {"state": {"data": cursor}, "callbacks": saving(3, crashes_after), "total_steps": 6}
    with toy.watch(run_dir, model, **options)[1] as watch:
        while not watch.should_stop:
            cursor.advance()
            watch.backward(model(*toy.batches(1, seed=cursor.position)[0]))
            watch.step()
    return [cursor.position, cursor.totals.tolist()]


def with_data_module(run_dir, crashes_after=None):
    lightning, job = HOSTS["lightning"], Job(parallel="ddp")

    class Data(Cursor, lightning.pl.LightningDataModule):
        def __init__(self):
            lightning.pl.LightningDataModule.__init__(self)
            Cursor.__init__(self)

        def train_dataloader(self):
            return job.train_loader()

    data, model = Data(), lightning.model_for(job)
    model.on_train_batch_start = lambda *_: data.advance()
    trainer = lightning.trainer_for(job, run_dir.parent)
    sw.attach(trainer, callbacks=saving(3, crashes_after), run_dir=run_dir, sinks=[])
    trainer.fit(model, datamodule=data)
    return [data.position, data.totals.tolist()]


def beside_unbroken(train, run_dir):
    with contextlib.suppress(CrashError):
        train(run_dir, 5)
    return {"resumed": train(run_dir), "unbroken": train(run_dir.with_suffix(".unbroken"))}


class UpdateCounts(sw.Callback):
    def on_step_end(self, run):
        optimizer = getattr(run.optimizers[0], "optim", run.optimizers[0])
        self.by_parameter = [int(each["step"]) for each in optimizer.state.values()]


def samples_seen(host, run_dir, kind=None, crashes_after=None):
    """A step takes 8 samples on one rank or two."""
    samples, job = Samples(), job_with(kind, steps=8, shuffle=True)
    job.parallel = job.parallel if world_size() > 1 else None
    counts = UpdateCounts()
    with contextlib.suppress(CrashError):
        host.run(job, run_dir, callbacks=[*saving(5, crashes_after), samples, counts])
    return {"samples": samples.by_step, "updates": counts.by_parameter}


if __name__ == "__main__":
    scenarios = {}
    if sys.argv[2] == "two":
        scenarios["cursor"] = partial(beside_unbroken, with_cursor)
        if "lightning" in list(HOSTS):
            scenarios["data_module"] = partial(beside_unbroken, with_data_module)
        for name, host in HOSTS.items():
            for kind in kinds(name):
                scenarios[f"{name}-{kind}"] = partial(beside_unbroken, partial(train, host, kind))
            scenarios[f"{name}-shrinks"] = partial(samples_seen, host, crashes_after=5)
        scenarios["zero-shrinks"] = partial(
            samples_seen, HOSTS["loop"], kind="zero", crashes_after=5
        )
    else:
        scenarios["zero-shrinks"] = partial(samples_seen, HOSTS["loop"], kind="zero")
    serve(scenarios)
