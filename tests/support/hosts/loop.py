import itertools
from types import SimpleNamespace

import torch

import stepwatch as sw
from tests.support.hosts.job import DTYPES, TinyLM, shard

Model = TinyLM


def prepare(job, model):
    wrapped = model
    if job.parallel:
        wrapped = (
            shard(model)
            if job.parallel == "fsdp2"
            else torch.nn.parallel.DistributedDataParallel(model)
        )
    if job.compiled:
        wrapped = torch.compile(wrapped, backend="aot_eager")
    job.scramble()
    return wrapped, *job.optimizer(model), job.train_loader()


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    losses = [model(**each)["loss"] for each in batches]
    model.train()
    return sum(losses) / len(losses)


def run_by_hand(job):
    """In full precision, with DDP's reduction held back as a careful user would."""
    model = Model(job.dropout)
    wrapped, optimizer, scheduler, loader = prepare(job, model)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(job.steps):
        for index in range(1, job.accumulate + 1):
            if job.parallel != "fsdp2":
                wrapped.require_backward_grad_sync = index == job.accumulate
            (wrapped(**next(batches))["loss"] / job.accumulate).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return SimpleNamespace(model=model)


def run(job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, **options):
    if not attach:
        return run_by_hand(job)
    model = model or Model(job.dropout)
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
    options = {"scaler": job.scaler(), "accumulate": job.accumulate, **options}
    return watch_prepared(job, run_dir, model, prepare(job, model), checkpoint, **options)


def watch_prepared(job, run_dir, model, prepared, checkpoint, *, casts=True, **options):
    wrapped, optimizer, scheduler, loader = prepared
    watch = sw.Watch(
        wrapped,
        optimizer,
        scheduler=scheduler,
        clip_norm=job.clip,
        run_dir=run_dir,
        **{"sinks": [], **options},
    )
    if checkpoint:
        watch.load_state_dict(checkpoint["watch"])
    with watch:
        dtype, evaluated = DTYPES[job.precision], watch.clock.step
        for batch in watch.batches(loader, steps=job.steps):
            with torch.autocast("cpu", dtype, enabled=casts and dtype is not None):
                loss = wrapped(**batch)["loss"]
            watch.backward(loss)
            watch.step()
            if (
                job.evaluate_every
                and watch.clock.step > evaluated
                and watch.clock.step % job.evaluate_every == 0
            ):
                evaluated = watch.clock.step
                with watch.evaluating():
                    watch.log({"loss": evaluate(wrapped, watch.batches(job.evaluation_loader()))})
    saved = {"model": model.state_dict(), "watch": watch.state_dict()}
    return SimpleNamespace(model=model, checkpoint=lambda: saved)
