import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import composer
import torch
from composer.algorithms import GradientClipping
from composer.core import Evaluator, Precision
from composer.utils import create_interval_scheduler
from composer.utils.parallelism import FSDP2Config
from torchmetrics import MeanMetric

import stepwatch as sw
from tests.support.hosts.job import DTYPES, TinyLM, shard

PRECISIONS = {"32": Precision.FP32, "bf16": Precision.AMP_BF16, "fp16": Precision.AMP_FP16}


def _autocast_on_the_cpu(precision, *_, **__):
    dtype = next(DTYPES[ours] for ours, theirs in PRECISIONS.items() if precision == theirs)
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()


# Composer has half precision only on a GPU.
composer.trainer.trainer.get_precision_context = _autocast_on_the_cpu


class Steps(composer.ComposerModel):
    """The ComposerModel's methods, for any of the tests' models."""

    def forward(self, batch=None, **fields):
        return super(composer.ComposerModel, self).forward(**(batch or fields))

    def loss(self, outputs, batch):
        return outputs["loss"]

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train=False):
        return {} if is_train else {"loss": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs["loss"])


class Model(Steps, TinyLM):
    def __init__(self, dropout=0.0):
        TinyLM.__init__(self, dropout)


def trainer_for(job, model=None, **arguments):
    os.environ.setdefault("NODE_RANK", "0")
    model = model or Model(job.dropout)
    if job.parallel == "fsdp2":  # Composer's own policy cannot shard a tied weight.
        shard(model)
    optimizer, scheduler = job.optimizer(model)
    defaults = {
        "train_dataloader": job.train_loader(job.batch_size * job.accumulate),
        "max_duration": f"{job.steps}ba",
        "device_train_microbatch_size": job.batch_size,
        "optimizers": optimizer,
        "schedulers": scheduler,
        "step_schedulers_every_batch": True,
        "algorithms": [GradientClipping("norm", job.clip)] if job.clip else [],
        "compile_config": {"backend": "aot_eager"} if job.compiled else None,
        "device": "cpu",
        "progress_bar": False,
        "run_name": "job",
        "seed": 0,
    }
    if job.evaluate_every:
        every = "1ep" if job.evaluate_every == 4 else f"{job.evaluate_every}ba"
        defaults["eval_dataloader"] = Evaluator(
            label="eval",
            dataloader=job.evaluation_loader(),
            eval_interval=create_interval_scheduler(
                every, include_end_of_training=False, checkpoint_events=False
            ),
        )
    trainer = composer.Trainer(model=model, **{**defaults, **arguments})
    if job.parallel == "fsdp2":
        trainer.state.fsdp_config = FSDP2Config()
    trainer.state.precision = PRECISIONS[job.precision]
    trainer.state.scaler = job.scaler() or trainer.state.scaler
    return trainer


def run(job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, **options):
    folder = Path(f"{run_dir}-trainer")
    saving = {"save_folder": str(folder), "save_interval": f"{job.steps}ba"} if saves else {}
    trainer = trainer_for(job, model, load_path=checkpoint and str(checkpoint), **saving)
    if attach:
        sw.attach(trainer, run_dir=run_dir, **{"sinks": [], **options})
    job.scramble()
    trainer.fit()
    newest = str(folder / "latest-rank0.pt")
    return SimpleNamespace(
        model=trainer._original_model, trainer=trainer, checkpoint=lambda: newest
    )
