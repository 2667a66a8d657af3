from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy

import stepwatch as sw
from tests.support.hosts.job import Job, TinyLM, shard, world_size


class Steps(TinyLM):
    """The LightningModule's methods, for either package's base class."""

    job = Job()

    def training_step(self, batch, index):
        return self(**batch)["loss"]

    def validation_step(self, batch, index):
        self.log("loss", self(**batch)["loss"])

    test_step = validation_step

    def predict_step(self, batch, index):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        optimizer, scheduler = self.job.optimizer(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        return self.job.train_loader()

    def val_dataloader(self):
        return self.job.evaluation_loader()

    test_dataloader = predict_dataloader = val_dataloader


class Model(Steps, pl.LightningModule):
    pass


class Sharded(Model):
    def configure_model(self):
        shard(self, self.device_mesh["data_parallel"])


def trainer_for(job, root, *, package=pl, **arguments):
    defaults = {
        "accelerator": "cpu",
        "devices": world_size(),
        "max_steps": job.steps,
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": job.clip,
        "log_every_n_steps": job.log_every,
        "limit_val_batches": None if job.evaluate_every else 0,
        "val_check_interval": job.evaluate_every and job.evaluate_every * job.accumulate,
        "check_val_every_n_epoch": None if job.evaluate_every else 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": root,
    }
    if job.precision == "fp16":  # On a CPU, Lightning would turn "16-mixed" into bf16.
        defaults["plugins"] = [MixedPrecision("16-mixed", "cpu", job.scaler())]
    elif job.precision == "bf16":
        defaults["precision"] = "bf16-mixed"
    if job.parallel == "fsdp2":
        defaults["strategy"] = ModelParallelStrategy(world_size(), 1)
    elif job.parallel:
        defaults["strategy"] = "ddp"
    return package.Trainer(**{**defaults, **arguments})


def model_for(job, cls=None):
    model = (cls or (Sharded if job.parallel == "fsdp2" else Model))(job.dropout)
    model.job = job
    return model


def run(
    job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, arguments=(), **options
):
    model = model or model_for(job)
    model.job = job
    root = Path(f"{run_dir}-trainer")
    saver = pl.callbacks.ModelCheckpoint(root, every_n_train_steps=job.steps)
    saving = {"callbacks": [saver], "enable_checkpointing": True} if saves else {}
    trainer = trainer_for(job, root, **saving, **dict(arguments))
    if attach:
        sw.attach(trainer, run_dir=run_dir, **{"sinks": [], **options})
    compiled = torch.compile(model, backend="aot_eager") if job.compiled else model
    job.scramble()
    trainer.fit(compiled, ckpt_path=checkpoint)
    return SimpleNamespace(model=model, trainer=trainer, checkpoint=lambda: saver.best_model_path)


class Manual(Model):
    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        job, optimizer = self.job, self.optimizers()
        self.manual_backward(super().training_step(batch, index) / job.accumulate)
        if (index + 1) % job.accumulate == 0:
            if job.clip and job.precision != "fp16":
                self.clip_gradients(optimizer, job.clip, "norm")
            optimizer.step()
            self.lr_schedulers().step()
            optimizer.zero_grad()

    def on_before_optimizer_step(self, optimizer):
        if self.job.clip and self.job.precision == "fp16":  # Only now are they unscaled.
            self.clip_gradients(optimizer, self.job.clip, "norm")


class ShardedManual(Manual, Sharded):
    pass


def run_manual(job, run_dir, *, model=None, **options):
    model = model or (ShardedManual if job.parallel == "fsdp2" else Manual)(job.dropout)
    own = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    return run(job, run_dir, model=model, arguments=own, **options)


manual = SimpleNamespace(Model=Manual, run=run_manual)
