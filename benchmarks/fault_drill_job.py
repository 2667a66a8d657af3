"""One rank of the fault drill: a small transformer on real text, in any host."""

import ctypes
import hashlib
import math
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import stepwatch as sw
from stepwatch.demo.corpus import read_corpus
from stepwatch.demo.model import ByteTransformer

CONTEXT, BATCH = 16, 16


class Fault(sw.Callback):
    critical = True

    kind: str
    step: int

    def on_batch_start(self, run, batch):
        since = run.step - self.step
        if self.kind == "divergence":
            run.host.learning_rates.scale(300 if 0 <= since < 8 else 1)
        if run.rank != 1:
            return
        if self.kind == "spike" and since == 0:
            for each in batch.values():
                each.fill_(0xFF)
        if self.kind == "slow rank" and 0 <= since < 60:
            time.sleep(0.05)
        if self.kind == "hang" and since == 0 and not (began := run.folder / "began").exists():
            for thread in threading.enumerate():  # Or it could freeze the last save too.
                if thread.name == "stepwatch-save":
                    thread.join()
            began.write_text(str(time.time()))
            while True:
                ctypes.PyDLL(None).sleep(600)  # Through PyDLL, it keeps the GIL.

    def on_loss(self, run, loss):
        is_due = (self.kind, run.step, run.rank) == ("nan", self.step, 1)
        return loss * math.nan if is_due else None


class Model(ByteTransformer):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(layers=1, width=48, context=CONTEXT)

    def forward(self, text, labels):
        return {"loss": ByteTransformer.forward(self, text, labels)}


def samples(data):
    windows = torch.tensor(list(data)).unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return [{"text": each[:-1], "labels": each[1:]} for each in windows[order]]


def optimizer_for(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - 0.9 * n / steps)


def loader_for(data):
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))


def loop(data, steps, device, options):
    model = Model().to(device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, scheduler = optimizer_for(model, steps)
    with sw.Watch(wrapped, optimizer, scheduler=scheduler, **options) as watch:
        for batch in watch.batches(loader_for(data), steps=steps):
            watch.backward(wrapped(**{k: v.to(device) for k, v in batch.items()})["loss"])
            watch.step()
    return model


def huggingface(data, steps, device, options):
    from transformers import Trainer, TrainingArguments

    model = Model().to(device)
    arguments = TrainingArguments(
        f"{options['run_dir']}-trainer",
        use_cpu=device.type == "cpu",
        ddp_backend=dist.get_backend(),
        ddp_find_unused_parameters=False,
        max_steps=steps,
        max_grad_norm=0,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=optimizer_for(model, steps))
    sw.attach(trainer, **options)
    trainer.train()
    return model


def lightning(data, steps, device, options):
    import lightning.pytorch as pl

    class Module(Model, pl.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_for(self, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = Module()
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=2,
        strategy="ddp",
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    sw.attach(trainer, **options)
    trainer.fit(model, loader_for(data))
    return model


def composer(data, steps, device, options):
    from composer import ComposerModel, Trainer

    class Module(Model, ComposerModel):
        def forward(self, batch=None, **fields):
            return Model.forward(self, **(batch or fields))

        def loss(self, outputs, batch):
            return outputs["loss"]

    os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])
    model = Module()
    optimizer, scheduler = optimizer_for(model, steps)
    trainer = Trainer(
        model=model,
        train_dataloader=loader_for(data),
        max_duration=f"{steps}ba",
        optimizers=optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        device="cpu" if device.type == "cpu" else "gpu",
        precision="fp32",
        progress_bar=False,
        seed=0,
    )
    sw.attach(trainer, **options)
    trainer.fit()
    return model


def guards(steps):
    return [
        sw.NonFiniteGuard(),
        sw.SpikeGuard(),
        sw.Rollback(every=steps // 10),
        sw.HangWatchdog(timeout=5),
        sw.StragglerDetector(),
        sw.CheckpointSaver(save_interval=steps // 5, num_checkpoints_to_keep=2),
    ]


def connect(device):
    """torchrun's store keeps the addresses of the ranks that it has killed."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def main(folder, host, steps, device_type, *runs):
    steps, device = int(steps), torch.device(device_type)
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    connect(device)
    corpus = read_corpus(None)
    data = samples(corpus.training)
    held_out = torch.utils.data.default_collate(samples(corpus.held_out))
    train = {each.__name__: each for each in (loop, huggingface, lightning, composer)}[host]
    for run in runs:
        run_dir = Path(folder, run)
        if (run_dir / "final-loss").exists():
            continue  # It was done before the restart.
        kind, mode = run.split(", ")
        callbacks = [Fault(kind, steps * 3 // 5 + 5), *(guards(steps) if mode == "guarded" else [])]
        options = {"callbacks": callbacks, "defaults": False, "sinks": [], "run_dir": run_dir}
        model = train(data, steps, device, options).cpu()
        if dist.get_rank() == 0:
            weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
            (run_dir / "weights").write_text(hashlib.sha256(weights).hexdigest())
            (run_dir / "final-loss").write_text(str(model(**held_out)["loss"].item()))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
