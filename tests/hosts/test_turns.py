"""Optimizers that step in turn, and optimizers that take a closure."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

import stepwatch as sw
from tests.support import toy
from tests.support.faults import outline

STEPS, CLIP = 8, 0.4


class Gan(nn.Module):
    def __init__(self, poisoned=None):
        super().__init__()
        torch.manual_seed(0)
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.maker = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.poisoned, self.calls = poisoned, 0

    def optimizers_of(self):
        return [torch.optim.Adam(each.parameters(), 0.02) for each in (self.critic, self.maker)]

    def loss(self, turn, x):
        if turn == 0:
            fake = self.maker(x).detach()
            return softplus(-self.critic(x + 2)).mean() + softplus(self.critic(fake)).mean()
        self.calls += 1
        loss = softplus(-self.critic(self.maker(x))).mean()
        return loss * math.nan if self.calls == self.poisoned else loss


DATA = torch.utils.data.DataLoader([x for x, _ in toy.batches(STEPS, 6)], batch_size=None)


def take_turns(model, optimizers, x, backward=torch.Tensor.backward, rows=None):
    for turn, optimizer in enumerate(optimizers):
        parameters = list((model.critic, model.maker)[turn].parameters())
        optimizer.zero_grad()
        backward(loss := model.loss(turn, x))
        if rows is not None:
            rows[-1][f"optimizer{turn}/loss"] = loss.item()
            rows[-1][f"optimizer{turn}/grad_norm"] = toy.norm64(each.grad for each in parameters)
            if not loss.isfinite():
                continue
        nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()


def by_hand(model, dtype=torch.float32):
    optimizers, rows = model.to(dtype).optimizers_of(), []
    for x in DATA:
        rows.append({})
        take_turns(model, optimizers, x.to(dtype), rows=rows)
    return SimpleNamespace(model=model, rows=rows)


def observed(model, run_dir, loader=DATA, **options):
    optimizers = model.optimizers_of()
    with sw.observe(model, optimizers, loader=loader, run_dir=run_dir, sinks=[], **options):
        for x in DATA:
            take_turns(model, optimizers, x)


def observed_without_loader(model, run_dir, **options):
    observed(model, run_dir, None, **options)


def watched(model, run_dir, **options):
    optimizers = model.optimizers_of()
    with sw.Watch(model, optimizers, clip_norm=CLIP, run_dir=run_dir, sinks=[], **options) as watch:
        for x in watch.batches(DATA, epochs=1):
            for turn, optimizer in enumerate(optimizers):
                watch.backward(model.loss(turn, x), optimizer=optimizer)
                assert watch.step(optimizer=optimizer) == (
                    not turn or model.calls != model.poisoned
                )


def in_lightning(model, run_dir, **options):
    from tests.support.hosts import lightning

    class Module(lightning.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.gan, self.automatic_optimization = model, False

        def configure_optimizers(self):
            return model.optimizers_of()

        def training_step(self, x):
            take_turns(model, self.optimizers(), x, self.manual_backward)

    trainer = lightning.trainer_for(lightning.Job(steps=-1, clip=None), ".", max_epochs=1)
    sw.attach(trainer, run_dir=run_dir, sinks=[], **options)
    trainer.fit(Module(), DATA)


LIGHTNING = pytest.param(in_lightning, marks=pytest.mark.slow)
ways = pytest.mark.parametrize("train", [observed, observed_without_loader, watched, LIGHTNING])


@ways
def test_each_has_its_own_loss_and_norm_and_the_weights_are_the_same(train, run_dir):
    train(model := Gan(), run_dir)
    assert toy.same_weights(model, by_hand(Gan()).model)
    for row, expected in zip(
        sw.read_metrics(run_dir), by_hand(Gan(), torch.float64).rows, strict=True
    ):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
        assert row["optimizer1/grad_clipped"] == (expected["optimizer1/grad_norm"] > CLIP)
        assert (row["train/loss"], row["lr/group1"]) == (row["optimizer0/loss"], 0.02)
    if train is not observed_without_loader:
        assert toy.values(run_dir, "train/samples") == list(range(6, 6 * STEPS + 1, 6))
    assert sw.read_incidents(run_dir) == []


@ways
def test_a_nan_skips_only_the_optimizer_that_has_it(train, run_dir):
    train(model := Gan(poisoned=3), run_dir)
    assert toy.same_weights(model, by_hand(Gan(poisoned=3)).model)
    assert toy.values(run_dir, "optimizer0/skipped") == [0] * STEPS
    assert toy.values(run_dir, "optimizer1/skipped") == [step == 2 for step in range(STEPS)]
    assert outline(run_dir) == [(3, "nonfinite", "skip")]
    assert "optimizer 1" in sw.read_incidents(run_dir)[0]["message"]


@pytest.mark.parametrize("train", [watched, LIGHTNING])
def test_a_resume_is_exact(train, run_dir):
    class Crash(sw.Callback):
        critical = True

        def on_step_end(self, run):
            assert run.step < 6

    with pytest.raises(AssertionError):
        train(Gan(), run_dir, callbacks=[sw.CheckpointSaver(save_interval=3), Crash()])
    train(model := Gan(), run_dir, callbacks=[sw.CheckpointSaver(save_interval=3)])
    assert toy.same_weights(model, by_hand(Gan()).model)
    assert [each["step"] for each in toy.manifest(run_dir)["starts"]] == [0, 3]
    assert [each["kind"] for each in sw.read_incidents(run_dir)] == ["crash"]


def test_a_step_cannot_mix_turns_with_a_common_update(run_dir):
    model = Gan()
    optimizers = model.optimizers_of()
    with (
        pytest.raises(sw.ConfigError, match="or to none"),
        toy.watch(run_dir, model, optimizers)[1] as watch,
    ):
        watch.backward(model.loss(0, torch.ones(2, 4)), optimizer=optimizers[0])
        watch.step()


class Sam(torch.optim.Optimizer):
    """Steps from the gradient at a point a little uphill."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base = torch.optim.SGD(self.param_groups, momentum=0.5)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        parameters = self.param_groups[0]["params"]
        self.before = [each.clone() for each in parameters]
        for each in parameters:
            each += 0.01 * each.grad

    @torch.no_grad()
    def second_step(self):
        torch._foreach_copy_(self.param_groups[0]["params"], self.before)
        self.base.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def with_closures(kind, way, data, run_dir):
    """Return the model, and the first loss and norm of each step."""
    model, firsts = toy.Regressor(), []
    optimizer = (
        Sam(model.parameters()) if "sam" in kind else torch.optim.LBFGS(model.parameters(), 0.1, 3)
    )
    start = {"observe": sw.observe, "watch": sw.Watch}.get(way)
    run = start and start(model, optimizer, run_dir=run_dir, sinks=[])
    with run or contextlib.nullcontext():
        for batch in run.batches(data) if way == "watch" else data:
            evaluations = []

            def closure(batch=batch, evaluations=evaluations):
                optimizer.zero_grad()
                loss = model(*batch)
                run.backward(loss) if way == "watch" else loss.backward()
                evaluations.append([loss.item(), toy.norm64(p.grad for p in model.parameters())])
                return loss

            if "sam" in kind:
                closure()
            if kind == "sam in halves":
                optimizer.first_step(), closure(), optimizer.second_step()
            else:
                (run if way == "watch" else optimizer).step(closure)
            firsts.append(evaluations[0])
    return model, firsts


@pytest.mark.parametrize(
    ("kind", "way"),
    [*itertools.product(["lbfgs", "sam"], ["observe", "watch"]), ("sam in halves", "observe")],
)
def test_a_closures_evaluations_are_one_step_which_a_nan_does_not_touch(kind, way, run_dir):
    data = toy.batches(5)
    bare, expected = with_closures(kind, None, data, None)
    data.insert(2, (data[0][0] * math.nan, data[0][1]))
    assert toy.same_weights(with_closures(kind, way, data, run_dir)[0], bare)
    rows = sw.read_metrics(run_dir)
    assert [row["train/samples"] for row in rows] == [4, 8, 12, 16, 20, 24]
    assert rows.pop(2)["guard/skipped"] == 1
    assert [[row["train/loss"], row["grad/norm"]] for row in rows] == [
        pytest.approx(each, rel=1e-5) for each in expected
    ]


@pytest.mark.slow
def test_a_rate_that_the_optimizer_computes_is_right_or_not_logged(tmp_path, said):
    from schedulefree import AdamWScheduleFree
    from transformers import Adafactor

    model = toy.Regressor()
    (optimizer := AdamWScheduleFree(model.parameters(), 0.1, warmup_steps=4)).train()
    toy.train(tmp_path / "free", 5, model=model, optimizer=optimizer)
    assert toy.values(tmp_path / "free", "lr/group0") == pytest.approx(
        [0.025, 0.05, 0.075, 0.1, 0.1]
    )

    toy.train(tmp_path / "factor", model=model, optimizer=Adafactor(model.parameters()))
    assert toy.values(tmp_path / "factor", "lr/group0") == []
    assert len(said("not logged")) == 1


@pytest.mark.slow
def test_lightnings_automatic_optimization_with_lbfgs(run_dir):
    from tests.support.hosts import lightning

    class Module(toy.Regressor, lightning.pl.LightningModule):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, 3)

        def training_step(self, batch):
            return self(*batch)

    bare, firsts = with_closures("lbfgs", None, toy.batches(5), None)
    trainer = lightning.trainer_for(lightning.Job(steps=5, clip=None), ".")
    sw.attach(trainer, run_dir=run_dir, sinks=[])
    trainer.fit(model := Module(), torch.utils.data.DataLoader(toy.batches(5), batch_size=None))
    assert toy.same_weights(model, bare)
    assert [[row["train/loss"], row["grad/norm"]] for row in sw.read_metrics(run_dir)] == [
        pytest.approx(each, rel=1e-5) for each in firsts
    ]
