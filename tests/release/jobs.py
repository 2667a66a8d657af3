"""One small job for each trainer, written against the first release's public names.

Do not edit these to make a test pass: they stand for programs that users already have. Each trains
for 3 epochs of 4 steps with shuffled data and momentum, and in torch with dropout, so a resume
that loses any of its state ends far from the unbroken run.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwatch as sw

STEPS, HALF_WAY = 12, 6
_DRAW = np.random.default_rng(0)
INPUTS = _DRAW.standard_normal((32, 4)).astype(np.float32)
TARGETS = np.sin(INPUTS[:, :1])
FIRST_WEIGHTS = [0.5 * _DRAW.standard_normal(shape, np.float32) for shape in ((8, 4), (1, 8))]


class Steps(sw.Callback):
    """A user's callback with state and a schedule. It can preempt the run half way."""

    stops: bool = False
    every: sw.When = "1ep"

    def __post_init__(self):
        self.seen, self.epoch_ends = [], []

    def on_batch_start(self, run, batch):
        if self.stops and run.step == HALF_WAY:
            run.request_preemption("the half-way mark")

    def on_step_end(self, run):
        self.seen.append(run.step)
        if run.due(self.every):
            self.epoch_ends.append(run.step)
        if run.step == 2:
            run.report("note", "A callback's own incident.", evidence={"answer": 42})

    def state_dict(self):
        return {"seen": self.seen, "epoch_ends": self.epoch_ends}

    def load_state_dict(self, state):
        self.seen, self.epoch_ends = state["seen"], state["epoch_ends"]


def _options(run_dir, steps, *more):
    callbacks = [
        sw.CheckpointSaver(save_interval="1ep"),
        sw.Preemption(exit_code=None),
        sw.EarlyStopper("train/loss", patience=100),
        sw.GradMonitor(log_layer_grad_norms=True),
        steps,
        *more,
    ]
    return {"callbacks": callbacks, "sinks": [], "run_dir": run_dir, "run_name": "job"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.tensor(each)) for each in FIRST_WEIGHTS)

    def forward(self, x, y):
        hidden = (x @ self.up.T).tanh()
        # `rand` gives the same numbers on every CPU, which `dropout` does not promise.
        hidden = hidden * (torch.rand(hidden.shape) > 0.25)
        return {"loss": (hidden @ self.down.T - y).square().mean()}

    def optimizer_and_scheduler(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def weights(self):
        return [*self.up.flatten().tolist(), *self.down.flatten().tolist()]


def _samples():
    return [
        {"x": torch.tensor(x), "y": torch.tensor(y)} for x, y in zip(INPUTS, TARGETS, strict=True)
    ]


def _loader():
    return DataLoader(_samples(), batch_size=8, shuffle=True)


def loop(run_dir, steps):
    torch.manual_seed(0)
    model = Net()
    optimizer, scheduler = model.optimizer_and_scheduler()
    options = _options(run_dir, steps, sw.SpikeGuard(), sw.Rollback())
    with sw.Watch(model, optimizer, scheduler=scheduler, clip_norm=1.0, **options) as watch:
        for batch in watch.batches(_loader(), epochs=3):
            watch.backward(model(**batch)["loss"])
            watch.step()
    return model.weights()


def huggingface(run_dir, steps):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)
    model = Net()
    arguments = TrainingArguments(
        "out", use_cpu=True, max_steps=STEPS, data_seed=0, report_to=[], disable_tqdm=True
    )
    trainer = Trainer(
        model, arguments, train_dataset=_samples(), optimizers=model.optimizer_and_scheduler()
    )
    sw.attach(trainer, **_options(run_dir, steps, sw.SpikeGuard(), sw.Rollback()))
    trainer.train()
    return model.weights()


def lightning(run_dir, steps):
    import lightning.pytorch as pl

    class Module(Net, pl.LightningModule):
        def training_step(self, batch, index):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, scheduler = self.optimizer_and_scheduler()
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    torch.manual_seed(0)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, gradient_clip_val=1.0, **quiet)
    sw.attach(trainer, **_options(run_dir, steps, sw.SpikeGuard(), sw.Rollback()))
    trainer.fit(model := Module(), _loader())
    return model.weights()


def composer(run_dir, steps):
    from composer import ComposerModel, Trainer
    from composer.algorithms import GradientClipping

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, batch):
            return self.net(**batch)

        def loss(self, outputs, batch):
            return outputs["loss"]

    model = Model()
    optimizer, scheduler = model.net.optimizer_and_scheduler()
    trainer = Trainer(
        model=model,
        train_dataloader=_loader(),
        max_duration="3ep",
        optimizers=optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        algorithms=[GradientClipping("norm", 1.0)],
        device="cpu",
        progress_bar=False,
        run_name="job",
        seed=0,
    )
    sw.attach(trainer, **_options(run_dir, steps, sw.SpikeGuard(), sw.Rollback()))
    trainer.fit()
    return model.net.weights()


def mindspore(run_dir, steps):
    import mindspore as ms

    ms.set_seed(0)
    up, down = (
        ms.nn.Dense(*each.shape[::-1], weight_init=ms.Tensor(each), has_bias=False)
        for each in FIRST_WEIGHTS
    )
    network = ms.nn.SequentialCell(up, ms.nn.Tanh(), down)
    rates = [0.1 * 0.9**step for step in range(STEPS)]
    optimizer = ms.nn.Momentum(network.trainable_params(), rates, 0.9)
    model = ms.train.Model(network, ms.nn.MSELoss(), optimizer)
    sw.attach(model, **_options(run_dir, steps))
    model.train(3, ms.dataset.NumpySlicesDataset((INPUTS, TARGETS), shuffle=True).batch(8))
    return [float(value) for each in (up, down) for value in each.weight.asnumpy().flat]
