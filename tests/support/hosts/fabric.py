"""Fabric's loop, observed and inside `Watch`."""

from types import SimpleNamespace

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

from tests.support.hosts import loop
from tests.support.hosts.job import TinyLM, shard, world_size
from tests.support.hosts.observed import drive


def prepare(job, model):
    options = {}
    if job.precision == "fp16":  # On a CPU, Fabric would turn "16-mixed" into bf16.
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", job.scaler())]
    elif job.precision == "bf16":
        options["precision"] = "bf16-mixed"
    if job.parallel == "fsdp2":
        options["strategy"] = ModelParallelStrategy(
            lambda model, mesh: shard(model, mesh["data_parallel"]), world_size(), 1
        )
    elif job.parallel:
        options["strategy"] = "ddp"
    fabric = Fabric(accelerator="cpu", devices=world_size(), **options)
    if job.parallel:
        fabric.launch()
    job.scramble()
    wrapped = fabric.setup_module(
        torch.compile(model, backend="aot_eager") if job.compiled else model
    )
    optimizer, scheduler = job.optimizer(wrapped)
    loader = DataLoader(job.train_data(), job.batch_size, job.shuffle, num_workers=job.workers)
    return fabric, (
        wrapped,
        fabric.setup_optimizers(optimizer),
        scheduler,
        fabric.setup_dataloaders(loader),
    )


def observe(job, run_dir, *, model=None, **options):
    model = model or TinyLM(job.dropout)
    fabric, prepared = prepare(job, model)
    wrapped, optimizer, scheduler, _ = prepared

    def train_on(batch, updates):
        with fabric.no_backward_sync(wrapped, enabled=not updates and job.parallel != "fsdp2"):
            fabric.backward(wrapped(**batch)["loss"] / job.accumulate)
        if updates:
            if job.clip:
                fabric.clip_gradients(
                    wrapped, optimizer, max_norm=job.clip, error_if_nonfinite=False
                )
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    return drive(job, run_dir, model, prepared, train_on, **options)


def watch(job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, **options):
    if not attach:
        return observe(job, run_dir, attach=False)
    model = model or TinyLM(job.dropout)
    fabric, prepared = prepare(job, model)
    options |= {"fabric": fabric, "accumulate": job.accumulate, "casts": False}
    return loop.watch_prepared(job, run_dir, model, prepared, checkpoint, **options)


observed = SimpleNamespace(Model=TinyLM, run=observe)
watched = SimpleNamespace(Model=TinyLM, run=watch)
