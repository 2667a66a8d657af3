"""A run's settings are recorded, and a resume follows those that the script now asks for."""

import collections
import json
import math
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import stepwatch as sw
from tests.support import toy
from tests.support.crashes import crash, resume_incidents, saving
from tests.support.hosts import loop
from tests.support.hosts.job import SAMPLES, Job, dataset


@dataclass
class TunedJob(Job):
    lr: float = 0.05
    decay: float = 0.01
    optimizer_class: type = torch.optim.AdamW
    samples_per_step: int = 8

    def optimizer(self, model):
        optimizer = self.optimizer_class(model.parameters(), lr=self.lr, weight_decay=self.decay)
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

    @property
    def batch_size(self):
        return super().batch_size * self.samples_per_step // 8


def test_run_json_has_the_settings_and_no_secret(host, run_dir, monkeypatch):
    command = ["train.py", "--lr", "0.05", "--hf-token", "hush1", "--db=https://me:hush2@db/x"]
    command += ["--hfToken", "hush3", '{"a": 1, "password": "hush 4"}', "wandb.key=hush5"]
    command += ["--header", "Authorization: Bearer hush6"]
    monkeypatch.setattr(sys, "argv", command)
    host.run(TunedJob(steps=1), run_dir, callbacks=[sw.CheckpointSaver()])
    recorded = toy.manifest(run_dir)["settings"]
    assert recorded["command"][:4] == command[:4]
    expected = {"optimizer": "AdamW", "lr": 0.05, "weight_decay": 0.01, "betas": [0.9, 0.999]}
    expected |= {"scheduler": "ExponentialLR", "batch_size": 8, "data_size": SAMPLES}
    assert {name: recorded[name] for name in expected} == expected
    assert isinstance(recorded["seed"], int)
    for path in (run_dir / "run.json", run_dir / "checkpoints/latest/manifest.json"):
        assert "hush" not in path.read_text()


class Decays(sw.Callback):
    def __post_init__(self):
        self.seen = set()

    def on_before_update(self, run):
        self.seen.add(run.optimizers[0].param_groups[0]["weight_decay"])


def test_a_new_rate_and_decay_apply_under_the_scheduler(host, run_dir):
    crash(host.run, TunedJob(), run_dir, callbacks=saving(3, 4))
    decays = Decays()
    host.run(TunedJob(lr=0.001, decay=0.2), run_dir, callbacks=[*saving(3), decays])
    expected = [(0.05 if step < 3 else 0.001) * 0.9**step for step in range(6)]
    assert toy.values(run_dir, "lr/group0") == pytest.approx(expected)
    assert decays.seen == {0.2}
    (incident,) = resume_incidents(run_dir)
    assert incident["evidence"] == {
        "changed": {"lr": [0.05, 0.001], "weight_decay": [0.01, 0.2]},
        "exact": True,
        "differs": [],
    }


SCHEDULES = {
    "none": lambda optimizer, lr: None,
    "lambda": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer, lr: lr_scheduler.CosineAnnealingLR(optimizer, 9, eta_min=1e-4),
    "one_cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=9),
    "sequential": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.StepLR(optimizer, 2)],
        [2],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rates_after_a_change_are_those_of_a_run_that_always_had_it(run_dir, name):
    def train(folder, lr, crashes_after=None):
        model = toy.Regressor()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        options = {"scheduler": SCHEDULES[name](optimizer, lr), "optimizer": optimizer}
        toy.train(folder, 8, model=model, callbacks=saving(3, crashes_after), **options)
        return toy.values(folder, "lr/group0")

    crash(train, run_dir, 0.01, 4)
    assert train(run_dir, 0.002)[3:] == pytest.approx(train(run_dir.with_name("new"), 0.002)[3:])


class Samples(sw.Callback):
    """Notes the samples of each step. No two of the data set's have the same tokens."""

    def __post_init__(self):
        self.by_step = collections.defaultdict(list)

    def on_batch_start(self, run, batch):
        known = [each["input_ids"].tolist() for each in dataset()]
        self.by_step[run.step] += map(known.index, batch["input_ids"].tolist())


@pytest.mark.parametrize("new_size", [4, 16, 6])
def test_each_sample_is_seen_once_an_epoch_with_a_new_batch_size(host, run_dir, new_size):
    first, second = Samples(), Samples()
    crash(host.run, TunedJob(steps=20, shuffle=True), run_dir, callbacks=[*saving(5, 6), first])
    left = math.ceil(24 / new_size)
    steps = 5 + left + math.ceil(SAMPLES / new_size)
    job = TunedJob(steps=steps, shuffle=True, samples_per_step=new_size)
    host.run(job, run_dir, callbacks=[*saving(100), second])
    seen = [*first.by_step[5], *(each for step in second.by_step.values() for each in step)]
    assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))
    (incident,) = resume_incidents(run_dir)
    assert incident["evidence"]["changed"]["batch_size"] == [8, new_size]


def test_another_optimizer_class_is_refused_and_nothing_is_lost(host, run_dir):
    crash(host.run, TunedJob(), run_dir, callbacks=saving(3, 4))
    with pytest.raises(sw.CheckpointError, match="optimizer AdamW, but this run uses SGD"):
        host.run(TunedJob(optimizer_class=torch.optim.SGD), run_dir, callbacks=saving(3))
    host.run(TunedJob(), run_dir, callbacks=saving(3))
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3]


def test_other_data_in_an_unfinished_run_is_told(run_dir):
    def train(seed, crashes_after=None):
        data = torch.utils.data.TensorDataset(*toy.batches(1, 24, seed)[0])
        toy.train(run_dir, data=DataLoader(data, 4), callbacks=saving(3, crashes_after))

    crash(train, 1, 4)
    train(2)
    (incident,) = resume_incidents(run_dir)
    assert "the data differs" in incident["message"]


def test_a_changed_command_line_alone_is_no_incident(run_dir, monkeypatch):
    crash(loop.run, Job(), run_dir, callbacks=saving(3, 4))
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--resume"])
    loop.run(Job(), run_dir, callbacks=saving(3))
    assert resume_incidents(run_dir) == []
    assert json.dumps(toy.manifest(run_dir)["settings"]["command"]).endswith('"--resume"]')


def test_describing_the_data_runs_none_of_its_code(run_dir):
    reads = []

    class Transforming(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    data = Transforming(zip(*toy.batches(1, 8)[0], strict=True))
    toy.train(run_dir, 2, data=DataLoader(data, 4), callbacks=saving(9))
    assert reads == list(range(8))
    assert toy.manifest(run_dir)["settings"]["data"]
