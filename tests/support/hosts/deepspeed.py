"""DeepSpeed's engine, observed, inside `Watch` and under the Hugging Face Trainer."""

import os
from types import SimpleNamespace

import torch.distributed as dist

from tests.support.hosts import loop
from tests.support.hosts.job import TinyLM
from tests.support.hosts.observed import drive
from tests.support.processes import free_port

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tests.support.hosts import huggingface

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled on first use.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU.


def config_for(job):
    """`job.parallel` is `zero1`, `zero2` or `zero3`. One process gets stage 2."""
    if not dist.is_initialized():
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        os.environ.update(alone, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False)
    unset_hf_deepspeed_config()
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    return {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": job.clip or 0.0,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {"enabled": job.precision == "fp16", "initial_scale_power": 10},
        "zero_optimization": {
            "stage": int((job.parallel or "zero2").removeprefix("zero")),
            "stage3_param_persistence_threshold": 10,
            "stage3_gather_16bit_weights_on_model_save": True,
            "overlap_comm": False,
            **dict.fromkeys(sizes, 5000),
        },
    }


def prepare(job, model):
    config = config_for(job)
    job.scramble()
    optimizer, scheduler = job.optimizer(model)
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    return engine, optimizer, scheduler, job.train_loader()


def observe(job, run_dir, *, model=None, **options):
    model = model or TinyLM(job.dropout)
    engine, *_ = prepared = prepare(job, model)

    def train_on(batch, updates):
        engine.backward(engine(**batch)["loss"])
        engine.step()

    return drive(job, run_dir, model, prepared, train_on, **options)


def watch(job, run_dir, *, model=None, checkpoint=None, attach=True, saves=False, **options):
    if not attach:
        return observe(job, run_dir, attach=False)
    model = model or TinyLM(job.dropout)
    prepared = prepare(job, model)
    return loop.watch_prepared(job, run_dir, model, prepared, checkpoint, casts=False, **options)


def train(job, run_dir, **options):
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)

    class WithJobsOptimizer(Trainer):
        """Under DeepSpeed, the Trainer builds both anew."""

        def create_optimizer(self, *args, **kwargs):
            self.optimizer, self._scheduler = job.optimizer(self.model)
            return self.optimizer

        def create_scheduler(self, *args, **kwargs):
            self.lr_scheduler = self._scheduler
            return self.lr_scheduler

        def _save(self, output_dir=None, state_dict=None):
            untied = state_dict and {name: each.clone() for name, each in state_dict.items()}
            super()._save(output_dir, untied)

    arguments = {"deepspeed": config_for(job), "cls": WithJobsOptimizer}
    return huggingface.run(job, run_dir, arguments=arguments, **options)


observed = SimpleNamespace(Model=TinyLM, run=observe)
watched = SimpleNamespace(Model=TinyLM, run=watch)
trainer = SimpleNamespace(Model=huggingface.Model, run=train)
