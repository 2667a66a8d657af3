"""Runs one `Case` in its trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import stepwatch as sw
from benchmarks.health import parts


@dataclass
class Case:
    name: str
    trainer: str
    check: str | None = None
    """The check that must name the bug. `None` for a healthy training."""
    onset: int = 1
    ranks: int = 1
    steps: int = 130
    model: Callable = parts.LanguageModel
    data: Callable = parts.text
    held_out: Callable | None = None
    evaluate_every: int = 20
    batch_size: int = 16
    accumulate: int = 1
    clip_norm: float | None = 1.0
    workers: int = 0
    callbacks: Callable = list
    also: tuple = ()
    """Checks that rightly find what the bug leads to."""
    parameters: Callable = lambda model: [p for p in model.parameters() if p.requires_grad]
    optimizer: Callable = torch.optim.AdamW
    lr: float = 1e-2
    schedule: Callable = lambda step: 1.0
    after_step: Callable = lambda model, step, kept: None
    quirks: set[str] = field(default_factory=set)
    """What the script does in a way that only its trainer allows."""

    def build(self, seed):
        torch.manual_seed(seed)
        model = self.model()
        optimizer = self.optimizer(self.parameters(model), lr=self.lr)
        torch.manual_seed(seed + 1 + (dist.get_rank() if self.ranks > 1 else 0))
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)

    def watching(self, run_dir):
        return {"callbacks": self.callbacks(), "run_dir": run_dir, "sinks": []}

    def loader(self):
        data, options = self.data(), {"num_workers": self.workers}
        if self.ranks > 1:
            whole = {"num_replicas": 1, "rank": 0} if "unsplit" in self.quirks else {}
            options["sampler"] = DistributedSampler(data, **whole)
        elif not isinstance(data, IterableDataset):
            options["shuffle"] = True
        return DataLoader(data, self.batch_size, **options)


def loop(case, run_dir, seed):
    model, optimizer, scheduler = case.build(seed)
    wrapped, kept = model, []
    if case.ranks > 1 and "no wrapper" not in case.quirks:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    called = model if "calls the inner module" in case.quirks else wrapped
    options = {"scheduler": scheduler, "clip_norm": case.clip_norm, "accumulate": case.accumulate}
    with sw.Watch(wrapped, optimizer, **options, **case.watching(run_dir)) as watch:
        for batch in watch.batches(case.loader(), steps=case.steps):
            watch.backward(called(**batch))
            watch.step()
            case.after_step(model, watch.clock.step, kept)
            if case.held_out and watch.clock.step % case.evaluate_every == 0:
                with watch.evaluating(), torch.no_grad():
                    model.train("no eval()" in case.quirks)
                    watch.log({"loss": model(**next(iter(DataLoader(case.held_out(), 256))))})
                    model.train("no train()" not in case.quirks)


def huggingface(case, run_dir, seed):
    import transformers
    from accelerate.state import AcceleratorState

    model, optimizer, scheduler = case.build(seed)
    kept = []

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            loss = model(**inputs)
            return (loss, {}) if return_outputs else loss

        def get_train_dataloader(self):
            return super().get_train_dataloader() if "own loader" in case.quirks else case.loader()

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            case.after_step(model, state.global_step, kept)

    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(
        f"{run_dir}-trainer",
        max_steps=case.steps,
        per_device_train_batch_size=case.batch_size,
        gradient_accumulation_steps=case.accumulate,
        dataloader_num_workers=case.workers,
        max_grad_norm=case.clip_norm or 0.0,
        eval_strategy="steps" if case.held_out else "no",
        eval_steps=case.evaluate_every,
        per_device_eval_batch_size=256,
        prediction_loss_only=True,
        use_cpu=True,
        ddp_backend="gloo" if case.ranks > 1 else None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        seed=seed,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=case.data(),
        eval_dataset=case.held_out and case.held_out(),
        optimizers=(optimizer, scheduler),
        callbacks=[AfterStep()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    sw.attach(trainer, **case.watching(run_dir))
    trainer.train()


def lightning(case, run_dir, seed):
    import lightning.pytorch as pl

    model, optimizer, scheduler = case.build(seed)
    kept = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = model, "manual" not in case.quirks

        def training_step(self, batch, index):
            loss = self.model(**batch)
            if not self.automatic_optimization:
                if "no zero_grad()" not in case.quirks:
                    self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def optimizer_zero_grad(self, *arguments):
            if "no zero_grad()" not in case.quirks:
                super().optimizer_zero_grad(*arguments)

        def on_train_batch_end(self, *_):
            case.after_step(model, self.global_step, kept)

        def validation_step(self, batch, index):
            self.log("val_loss", self.model(**batch))

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=case.ranks,
        strategy="ddp" if case.ranks > 1 else "auto",
        max_steps=case.steps,
        accumulate_grad_batches=case.accumulate,
        val_check_interval=case.evaluate_every if case.held_out else None,
        check_val_every_n_epoch=None if case.held_out else 1,
        limit_val_batches=None if case.held_out else 0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    sw.attach(trainer, **case.watching(run_dir))
    trainer.fit(Module(), case.loader(), case.held_out and DataLoader(case.held_out(), 256))


def composer(case, run_dir, seed):
    import composer

    model, optimizer, scheduler = case.build(seed)
    kept = []

    class Model(composer.ComposerModel):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(**batch)

        def loss(self, outputs, batch):
            return outputs

    class AfterStep(composer.Callback):
        def batch_end(self, state, logger):
            case.after_step(model, int(state.timestamp.batch), kept)

    trainer = composer.Trainer(
        model=Model(),
        train_dataloader=case.loader(),
        max_duration=f"{case.steps}ba",
        optimizers=optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        callbacks=[AfterStep()],
        device="cpu",
        progress_bar=False,
        seed=seed,
    )
    sw.attach(trainer, **case.watching(run_dir))
    trainer.fit()
    trainer.close()


TRAINERS = {each.__name__: each for each in (loop, huggingface, lightning, composer)}
