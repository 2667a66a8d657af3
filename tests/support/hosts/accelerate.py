"""Accelerate's loop, observed and inside `Watch`."""

from types import SimpleNamespace

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import GradientAccumulationPlugin
from torch.utils.data import DataLoader

from tests.support.hosts import loop
from tests.support.hosts.job import TinyLM, shard, world_size
from tests.support.hosts.observed import drive


def prepare(job, model):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    is_sharded = "fsdp2" in (job.parallel or "")
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_plugin=GradientAccumulationPlugin(
            num_steps=job.accumulate, sync_each_batch=job.parallel == "fsdp2, each batch"
        ),
        mixed_precision=job.precision.replace("32", "no"),
    )
    if job.precision == "fp16":  # Accelerate makes no scaler on a CPU.
        accelerator.scaler, accelerator.native_amp = job.scaler(), True
    if is_sharded:  # Nor does it choose FSDP there.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        shard(model)
    job.scramble()
    optimizer, scheduler = job.optimizer(model)
    scheduler.gamma **= 1 / world_size()  # Accelerate steps it once for each rank.
    loader = DataLoader(job.train_data(), job.batch_size, job.shuffle, num_workers=job.workers)
    wrapped, *others = accelerator.prepare(model, optimizer, scheduler, loader)
    assert accelerator.is_fsdp2 == is_sharded
    if job.compiled:
        wrapped = torch.compile(wrapped, backend="aot_eager")
    return accelerator, (wrapped, *others)


def observe(job, run_dir, *, model=None, **options):
    model = model or TinyLM(job.dropout)
    accelerator, prepared = prepare(job, model)
    wrapped, optimizer, scheduler, _ = prepared

    def train_on(batch, updates):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch)["loss"])
            if accelerator.sync_gradients and job.clip:
                accelerator.clip_grad_norm_(wrapped.parameters(), job.clip)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    return drive(job, run_dir, model, prepared, train_on, **options)


def watch(job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, **options):
    if not attach:
        return observe(job, run_dir, attach=False)
    model = model or TinyLM(job.dropout)
    accelerator, prepared = prepare(job, model)
    options |= {"accelerator": accelerator, "casts": False}
    return loop.watch_prepared(job, run_dir, model, prepared, checkpoint, **options)


observed = SimpleNamespace(Model=TinyLM, run=observe)
watched = SimpleNamespace(Model=TinyLM, run=watch)
