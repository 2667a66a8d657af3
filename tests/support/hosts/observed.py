"""A loop with its own accumulation, scaler and clipping, to which `observe` adds one line."""

import contextlib
import itertools
from types import SimpleNamespace

import torch

import stepwatch as sw
from tests.support.hosts import loop
from tests.support.hosts.job import DTYPES, TinyLM

Model = TinyLM


def drive(job, run_dir, model, prepared, train_on, *, attach=True, **options):
    """`train_on(batch, updates)` is the loop's body."""
    wrapped, optimizer, scheduler, loader = prepared
    observer = attach and sw.observe(
        wrapped,
        optimizer,
        scheduler=scheduler,
        loader=loader,
        total_steps=job.steps,
        run_dir=run_dir,
        **{"sinks": [], **options},
    )
    with observer or contextlib.nullcontext():
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(1, job.steps + 1):
            for index in range(1, job.accumulate + 1):
                train_on(next(batches), index == job.accumulate)
            if job.evaluate_every and step % job.evaluate_every == 0:
                with observer.evaluating() if observer else contextlib.nullcontext():
                    loss = loop.evaluate(wrapped, job.evaluation_loader())
                    if observer:
                        observer.log({"loss": loss})
    return SimpleNamespace(model=model)


def run(job, run_dir, *, model=None, **options):
    model = model or Model(job.dropout)
    wrapped, optimizer, scheduler, _ = prepared = loop.prepare(job, model)
    scaler, dtype = job.scaler() or torch.amp.GradScaler(enabled=False), DTYPES[job.precision]

    def train_on(batch, updates):
        wrapped.require_backward_grad_sync = updates
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = wrapped(**batch)["loss"] / job.accumulate
        scaler.scale(loss).backward()
        if updates:
            if job.clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()

    return drive(job, run_dir, model, prepared, train_on, **options)
