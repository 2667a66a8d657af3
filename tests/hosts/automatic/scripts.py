"""Training scripts that know nothing of stepwatch. Each prints its weights' digest."""

import hashlib
import math
import multiprocessing
import os
import random
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

from tests.support.hosts.job import Job, TinyLM


def finish(model):
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    # One write: torchrun's ranks are unbuffered, and the pieces of their lines would interleave.
    print(f"digest {hashlib.sha256(weights).hexdigest()} {random.random()}\n", end="", flush=True)


def loop(poisoned=None):
    """The wrappers come after the optimizer, as in many scripts."""
    if is_launched := "RANK" in os.environ:
        dist.init_process_group("gloo")
    job, model = Job(accumulate=2, precision="fp16"), TinyLM()
    (optimizer, scheduler), scaler = job.optimizer(model), torch.amp.GradScaler("cpu")
    wrapped = nn.parallel.DistributedDataParallel(model) if is_launched else model
    for index, batch in enumerate((list(job.train_loader()) * 2)[:12], 1):
        loss = wrapped(**batch)["loss"] / 2
        scaler.scale(loss * math.nan if str(index) == poisoned else loss).backward()
        if index % 2 == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
    finish(model)
    if is_launched:
        dist.destroy_process_group()


def accelerated():
    from accelerate import Accelerator

    job, model = Job(), TinyLM()
    accelerator = Accelerator(cpu=True)
    wrapped, optimizer, scheduler, loader = accelerator.prepare(
        model, *job.optimizer(model), job.train_loader()
    )
    for batch in [*loader, *loader][:6]:
        accelerator.backward(wrapped(**batch)["loss"])
        accelerator.clip_grad_norm_(wrapped.parameters(), job.clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    finish(model)


def sweep():
    """Two trials that differ in nothing that stepwatch can see."""
    import lightning.pytorch as pl

    class Model(TinyLM, pl.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"] + decay * self.gain.square().sum()

        def configure_optimizers(self):
            optimizer, scheduler = job.optimizer(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    job = Job()
    for decay in (0.0, 0.5):  # noqa: B007
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        trainer = pl.Trainer(max_steps=job.steps, gradient_clip_val=job.clip, **options)
        trainer.fit(model := Model(), job.train_loader())
        finish(model)


def hogwild():
    def work():
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.ones(2, 2)).sum().backward()
            optimizer.step()
            together.wait(100)

    context, model = multiprocessing.get_context("fork"), nn.Linear(2, 1).share_memory()
    together, workers = context.Barrier(2), [context.Process(target=work) for _ in range(2)]
    for each in workers:
        each.start()
    for each in workers:
        each.join()
    sys.exit(max(each.exitcode for each in workers))


def until_signalled():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()
        print("training", flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
