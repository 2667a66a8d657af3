import os
from pathlib import Path
from types import SimpleNamespace

import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.utils.data import SequentialSampler
from transformers import Trainer, TrainingArguments

import stepwatch as sw
from tests.support.hosts.job import TinyLM, dataset, shard

IS_4 = transformers.__version__.startswith("4.")


class Model(TinyLM):
    def state_dict(self, *args, **kwargs):
        # safetensors refuses tied weights.
        return {name: value.clone() for name, value in super().state_dict(*args, **kwargs).items()}


def trainer_for(job, output_dir, model=None, *, cls=Trainer, trainer_callbacks=None, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_DYNAMO_BACKEND", None)  # 4.x leaves it set for the next trainer.
    model = model or Model(job.dropout)
    if job.parallel == "fsdp2":
        shard(model)
    defaults = {
        "use_cpu": True,
        "data_seed": 0,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "max_grad_norm": job.clip or 0.0,
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "train_sampling_strategy": "random" if job.shuffle else "sequential",
        "dataloader_num_workers": job.workers,
        "dataloader_persistent_workers": job.loader == "persistent",
        "eval_strategy": {None: "no", 4: "epoch"}.get(job.evaluate_every, "steps"),
        "eval_steps": job.evaluate_every,
        "logging_steps": job.log_every,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "ddp_backend": "gloo" if job.parallel else None,
        "torch_compile_backend": "aot_eager" if job.compiled else None,
    }
    in_order = IS_4 and defaults.pop("train_sampling_strategy") == "sequential"
    trainer = cls(
        model,
        TrainingArguments(str(output_dir), **{**defaults, **arguments}),
        train_dataset=job.train_data(),
        eval_dataset=dataset(),
        optimizers=job.optimizer(model),
        callbacks=trainer_callbacks,
    )
    if in_order:
        trainer._get_train_sampler = SequentialSampler
    accelerator = trainer.accelerator
    if job.precision == "fp16":  # Accelerate makes no scaler on a CPU.
        accelerator.scaler, accelerator.native_amp = job.scaler(), True
    if job.parallel == "fsdp2":  # Nor does it choose FSDP there.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        trainer.is_fsdp_enabled = True
    return trainer


def run(
    job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, arguments=(), **options
):
    output_dir = Path(f"{run_dir}-trainer")
    saving = {"save_strategy": "steps", "save_steps": job.steps} if saves else {}
    trainer = trainer_for(job, output_dir, model, **saving, **dict(arguments))
    if attach:
        sw.attach(trainer, run_dir=run_dir, **{"sinks": [], **options})
    job.scramble()
    trainer.train(resume_from_checkpoint=checkpoint)
    newest = lambda: sw.latest_checkpoint(run_dir) or str(max(output_dir.glob("checkpoint-*")))  # noqa: E731
    return SimpleNamespace(model=trainer.model, trainer=trainer, checkpoint=newest)
