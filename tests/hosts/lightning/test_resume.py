"""Lightning's own tools, which save, load or replace the weights behind stepwatch's back."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw
from tests.checkpoint.test_other_weights import exported
from tests.support import toy
from tests.support.crashes import crash, resume_incidents, saving
from tests.support.hosts import lightning
from tests.support.hosts.job import Job

pytestmark = pytest.mark.slow


class Module(toy.Regressor, pl.LightningModule):
    lr = 0.02

    @property
    def backbone(self):
        return self.net[0]

    def training_step(self, batch, index):
        return self(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


SEARCH = {"max_lr": 0.1, "early_stop_threshold": None}
TOOLS = {
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.005, 2, annealing_epochs=2, device="cpu"),
    "unfreezing": lambda: callbacks.BackboneFinetuning(1),
    "pruning": lambda: callbacks.ModelPruning(
        "l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False
    ),
    "lr_finder": lambda: callbacks.LearningRateFinder(num_training_steps=15, **SEARCH),
}


def fit(tool, run_dir, crashes_after=None, own=()):
    model = Module(dropout=0.1)
    loader = DataLoader(TensorDataset(*toy.batches(1, 24)[0]), 8, shuffle=True)
    own = [TOOLS[tool]()] if tool in TOOLS else list(own)
    trainer = lightning.trainer_for(Job(steps=-1, clip=None), ".", max_epochs=4, callbacks=own)
    if run_dir:
        sw.attach(trainer, callbacks=saving(4, crashes_after), run_dir=run_dir, sinks=[])
    if tool == "tuner":
        Tuner(trainer).lr_find(model, loader, num_training=15, **SEARCH)
    trainer.fit(model, loader)
    return model


@pytest.mark.parametrize("tool", [*TOOLS, "tuner"])
def test_a_resumed_run_delivers_the_weights_of_the_bare_one(run_dir, said, tool):
    bare = fit(tool, None)
    crash(fit, tool, run_dir, 10)
    assert toy.digest(fit(tool, run_dir)) == toy.digest(bare)
    assert resume_incidents(run_dir) == []
    assert said("be exact") == []
    assert list(toy.series(run_dir, "train/loss")) == list(range(1, 13))
    if tool in ("ema", "swa"):
        assert toy.same_weights(exported(run_dir), bare)
        assert toy.same_weights(fit(tool, run_dir), bare)


def test_a_scheduler_that_a_callback_installed_is_missed(run_dir, said):
    class Installs(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if not trainer.current_epoch:
                scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers[0], 1)
                trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler))

    crash(fit, None, run_dir, 5, [Installs()])
    fit(None, run_dir, None, [Installs()])
    assert len(said("may not be exact: the saved run used the scheduler StepLR")) == 1
