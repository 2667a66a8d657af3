"""Each host's bare loop, the same under stepwatch, and the same under the host's own monitors."""

import functools
import tempfile

import torch
from torch.utils.data import DataLoader

import stepwatch as sw

CLIP = 0.01
"""So low that every step is clipped. stepwatch saves time on those that are not."""


def monitors_and_guards():
    """Without `HealthCheck`, whose rare looks only a mean shows. The case `defaults` has it."""
    return [each for each in sw.defaults() if not isinstance(each, sw.HealthCheck)]


def watching(monitors):
    """The defaults, with each parameter's norm on every step; or only the first so many of them."""
    # The loops step in turn, which would pass for a GAN and switch the rules for the loss off.
    options = {"run_dir": tempfile.mkdtemp(), "objective": "supervised"}
    if monitors == "defaults":
        return options
    if monitors == "reruns":
        return {"callbacks": [sw.RerunGuard(every=100)], **options}
    callbacks = [sw.GradMonitor(log_layer_grad_norms=True), *monitors_and_guards()[1:]]
    kept = callbacks if monitors == "ours" else callbacks[:monitors]
    return {"callbacks": kept, "defaults": False, **options}


def is_watched(monitors):
    return monitors not in (None, "peers", "empty")


def contenders(train, peers):
    """A second bare loop shows how far two runs of the same code lie apart."""
    kinds = {"bare": None, "stepwatch": "ours", peers: "peers", "bare again": None}
    return {name: functools.partial(train, monitors=kind) for name, kind in kinds.items() if name}


def one_more_each(bare):
    """What the host takes to call any callback; then the engine, and one more default each time."""
    names = [
        "stepwatch's engine",
        *(f"and `{type(each).__name__}`" for each in monitors_and_guards()),
    ]
    watched = {name: functools.partial(bare, monitors=count) for count, name in enumerate(names)}
    empty = functools.partial(bare, monitors="empty")
    return {"bare": bare, "An empty callback of the host's own": empty, **watched}


def read_each_norm(model):
    sum(each.grad.norm().item() ** 2 for each in model.parameters())


def loop(
    model, optimizer, device, *, clip=CLIP, peers="`.item()` for each parameter", do=read_each_norm
):
    """The peer is the bare loop that also calls `do` after the backward pass."""

    def train(batches, monitors):
        if is_watched(monitors):
            with sw.Watch(model, optimizer, clip_norm=clip, **watching(monitors)) as watch:
                for batch in watch.batches(batches):
                    watch.backward(model(*batch))
                    watch.step()
            return
        for batch in batches:
            model(*batch).backward()
            if monitors == "peers":
                do(model)
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()

    return contenders(train, peers)


def huggingface(model, optimizer, device):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, inputs, labels):
            return {"loss": self.inner(inputs, labels)}

    def train(batches, monitors):
        arguments = TrainingArguments(
            tempfile.mkdtemp(),
            use_cpu=device.type == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=1,
            max_grad_norm=CLIP,
            lr_scheduler_type="constant",
            logging_steps=1 if monitors == "peers" else 500,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(
            Wrapper(),
            arguments,
            data_collator=lambda one: dict(zip(("inputs", "labels"), one[0], strict=True)),
            train_dataset=batches,
            optimizers=(optimizer, None),
            callbacks=[TrainerCallback()] if monitors == "empty" else [],
        )
        if is_watched(monitors):
            sw.attach(trainer, **watching(monitors))
        trainer.train()

    return contenders(train, "its own log on every step")


def lightning(model, optimizer, device):
    import lightning.pytorch as pl

    class Wrapper(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = model

        def training_step(self, batch):
            return self.inner(*batch)

        def configure_optimizers(self):
            return optimizer

    class Logging(Wrapper):
        def training_step(self, batch):
            self.log("loss", loss := self.inner(*batch))
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(pl.utilities.grad_norm(self, 2))

    def train(batches, monitors):
        options = {"logger": False, "callbacks": [pl.Callback()] if monitors == "empty" else []}
        if monitors == "peers":
            own = [
                pl.callbacks.LearningRateMonitor("step"),
                pl.callbacks.DeviceStatsMonitor(),
                pl.callbacks.ThroughputMonitor(lambda batch: len(batch[0])),
            ]
            logger = pl.loggers.CSVLogger(tempfile.mkdtemp())
            options = {"logger": logger, "callbacks": own, "log_every_n_steps": 1}
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            max_epochs=1,
            gradient_clip_val=CLIP,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        if is_watched(monitors):
            sw.attach(trainer, **watching(monitors))
        trainer.fit(Logging() if monitors == "peers" else Wrapper(), DataLoader(batches, None))

    return contenders(train, "its monitors and CSV logger")


def composer(model, optimizer, device):
    from composer import Callback, ComposerModel, Trainer, algorithms, callbacks, loggers

    class Wrapper(ComposerModel):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, batch):
            return self.inner(*batch)

        def loss(self, outputs, batch):
            return outputs

    def train(batches, monitors):
        options = {"callbacks": [Callback()] if monitors == "empty" else []}
        if monitors == "peers":
            norms = callbacks.OptimizerMonitor(log_optimizer_metrics=False, batch_log_interval=1)
            others = callbacks.SpeedMonitor, callbacks.LRMonitor, callbacks.MemoryMonitor
            own = [norms, callbacks.RuntimeEstimator(), *(each() for each in others)]
            file = f"{tempfile.mkdtemp()}/log"
            logger = loggers.FileLogger(
                file, capture_stdout=False, capture_stderr=False, log_traces=False
            )
            options = {"callbacks": own, "loggers": [logger]}
        trainer = Trainer(
            model=Wrapper(),
            train_dataloader=DataLoader(batches, None),
            optimizers=optimizer,
            algorithms=[algorithms.GradientClipping("norm", CLIP)],
            device_train_microbatch_size=10**6,
            spin_dataloaders=False,
            max_duration="1ep",
            device="cpu" if device.type == "cpu" else "gpu",
            precision="fp32",
            progress_bar=False,
            **options,
        )
        if is_watched(monitors):
            sw.attach(trainer, **watching(monitors))
        trainer.fit()

    return contenders(train, "its monitors and file logger")


HOSTS = {each.__name__: each for each in (loop, huggingface, lightning, composer)}
