import copy
import math
import mmap
import pickle

import psutil
import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.backends.torch.device import TorchDevice
from stepwatch.backends.torch.inspection.probe import TorchProbe
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.support import toy
from tests.support.faults import BadWeights, SteadyJob, incidents


def verdict(run_dir):
    return judge(Glance(run_dir))


def found(run_dir):
    return {each["evidence"]["check"]: each["evidence"] for each in incidents(run_dir, "finding")}


class Each(sw.Callback):
    def __init__(self, action):
        self._action = action

    def on_step_end(self, run):
        self._action(run)


def test_a_finding_comes_once_and_closes_when_its_condition_ends(run_dir):
    def launch(steps, rate):
        model = toy.Regressor()
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        toy.train(
            run_dir, steps, model=model, optimizer=optimizer, callbacks=[sw.CheckpointSaver()]
        )
        return verdict(run_dir)

    assert launch(40, 0.0).health == launch(80, 0.0).health == "attention"
    mended = launch(120, 0.01)
    assert mended.health == "recovered"
    assert mended.findings == [{"step": 32, "check": "zero_lr", "open": False}]
    assert len(incidents(run_dir, "finding")) == 1


def test_a_finding_stays_open_in_a_launch_that_is_too_short_to_check(run_dir):
    for steps in (40, 42):
        model = toy.Regressor()
        model.unused = nn.Linear(1, 1)
        toy.train(run_dir, steps, model=model, callbacks=[sw.CheckpointSaver()])
    assert found(run_dir)["no_gradient"]["parameters"] == ["unused.weight", "unused.bias"]
    assert verdict(run_dir).health == "attention"


def test_a_check_is_switched_off_by_name(run_dir):
    model = toy.Regressor()
    model.unused = nn.Linear(1, 1)
    toy.train(
        run_dir,
        40,
        model=model,
        config={"callbacks": {"health_check": {"ignore": ["no_gradient"]}}},
    )
    assert verdict(run_dir).health == "healthy"
    with pytest.raises(sw.ConfigError, match="did you mean 'no_gradient'"):
        sw.HealthCheck(ignore=["no_gradients"])


def test_a_block_that_runs_without_a_gradient_is_no_unchosen_expert(run_dir):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)])

        def forward(self, x, y):
            return nn.functional.mse_loss(self.layers[1](self.layers[0](x).detach()), y)

    toy.train(run_dir, 40, model=Model())
    assert found(run_dir)["no_gradient"]["parameters"] == ["layers.0.weight", "layers.0.bias"]


def test_weights_that_the_last_update_ruins_fail_the_run(host, run_dir):
    host.run(SteadyJob(steps=6), run_dir, callbacks=[BadWeights([6], math.nan)])
    assert math.isfinite(toy.values(run_dir, "train/loss")[-1])
    assert (verdict(run_dir).health, list(found(run_dir))) == ("failed", ["nonfinite_weights"])


def test_what_a_rollback_mends_is_no_finding(run_dir):
    toy.train(run_dir, 60, callbacks=[BadWeights([6], math.nan), sw.Rollback()])
    assert (verdict(run_dir).health, found(run_dir)) == ("recovered", {})


def test_evaluating_another_model_is_not_evaluating_in_train_mode(run_dir):
    model, watch = toy.watch(run_dir, toy.Regressor(dropout=0.5))
    average = copy.deepcopy(model).eval()
    with watch:
        for batch in watch.batches(toy.batches(4), steps=2):
            watch.backward(model(*batch))
            watch.step()
            with watch.evaluating():
                average(*batch)
            assert not any(each._forward_pre_hooks for each in model.modules())
    assert (
        verdict(run_dir).not_checked["train_mode"] == "stepwatch saw no evaluation call the model"
    )


def test_copies_of_the_model_get_no_hook(run_dir):
    model, watch = toy.watch(run_dir, toy.Regressor(dropout=0.5), callbacks=[sw.Preemption()])
    with watch, watch.evaluating():
        assert model._forward_pre_hooks and model._forward_hooks
        twin, pickled = copy.deepcopy(model), pickle.dumps(model)
    assert b"stepwatch" not in pickled
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in twin.modules())
    assert not vars(model._forward_pre_hooks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_layer_is_checked_like_any_other(run_dir):
    model = toy.Regressor()
    model.net[1] = torch.jit.script(nn.BatchNorm1d(8))
    toy.train(run_dir, 40, model=model)
    assert verdict(run_dir).health == "healthy"
    assert not [each for each in verdict(run_dir).not_checked.values() if "failed" in each]


def test_an_evaluation_before_the_first_step_can_leave_eval_mode_on(run_dir):
    model, watch = toy.watch(run_dir, toy.Regressor(dropout=0.5))
    with watch:
        model.eval()
        with watch.evaluating():
            model(*toy.batches(1)[0])
        for batch in watch.batches(toy.batches(8)):
            watch.backward(model(*batch))
            watch.step()
    assert found(run_dir)["eval_mode"]["modules"] == ["net.2"]


def test_a_baseline_score_is_no_rollout_and_a_bias_may_cancel(run_dir):
    model, watch = toy.watch(run_dir)
    with watch:
        with torch.no_grad():
            assert all(model(*batch) > 0 for batch in toy.batches(20))
        for x, _ in watch.batches(toy.batches(40)):
            watch.backward(nn.functional.softplus(model.net(x) - model.net(x + 1)).mean())
            watch.step()
    assert (Glance(run_dir).objective, found(run_dir)) == (None, {})


def test_overfitting_follows_an_evaluation_loss_of_any_name(run_dir):
    model, watch = toy.watch(run_dir)
    with watch:
        for batch in watch.batches(toy.batches(60)):
            watch.backward(model(*batch))
            watch.step()
            if watch.clock.step % 10 == 0:
                with watch.evaluating():
                    watch.log({"wiki_loss": watch.clock.step, "code_loss": 1.0})
    assert found(run_dir)["overfitting"]["best_step"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "function"])
def test_nothing_is_compiled_again(run_dir, what):
    def graphs(**options):
        torch._dynamo.reset()
        compiled, model = [], toy.Regressor(dropout=0.5)
        target = model if what == "model" else lambda *batch: model(*batch)
        call = torch.compile(target, backend=lambda graph, _: compiled.append(1) or graph)
        _, watch = toy.watch(run_dir, call if what == "model" else model, **options)
        with watch:
            for batch in watch.batches(toy.batches(8), steps=8):
                watch.backward(call(*batch))
                watch.step()
                with watch.evaluating(), torch.no_grad():
                    model.eval()
                    call(*batch)
                    model.train()
        assert not any(each._forward_pre_hooks for each in model.modules())
        return len(compiled)

    assert graphs() == graphs(defaults=False) == 2


def pages(kept, size):
    kept.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    kept[-1][:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


@pytest.mark.parametrize(("until", "is_leak"), [(math.inf, True), (50, False)])
def test_a_leak_is_found_and_a_cache_is_not(run_dir, until, is_leak):
    kept, memory = [], psutil.Process().memory_info()
    size = max(2, memory.rss // 2**29) * 2**20
    grow = Each(lambda run: run.step < until and pages(kept, size))
    toy.train(run_dir, 180, data=toy.batches(50), callbacks=[grow])
    assert list(found(run_dir)) == ["memory_growth"] * is_leak
    if is_leak:
        assert found(run_dir)["memory_growth"]["bytes_per_step"] == pytest.approx(size, rel=0.1)


def test_device_memory_that_will_run_out_is_found_in_the_first_epoch(run_dir, monkeypatch):
    """The device's figures are made up, as there is no GPU here."""
    used = [1e9]
    monkeypatch.setattr(TorchDevice, "memory", lambda _: {"allocated_bytes": used[0]})
    monkeypatch.setattr(TorchDevice, "free_bytes", lambda _: 2e9 - used[0])
    grow = Each(lambda run: used.append(used.pop() + 1e7))
    toy.train(run_dir, 120, data=toy.batches(120), callbacks=[grow])
    (incident,) = incidents(run_dir, "finding")
    assert incident["step"] < 60
    assert (incident["evidence"]["memory"], incident["evidence"]["runs_out_at_step"]) == (
        "device",
        101,
    )


def test_a_check_that_fails_is_listed_as_not_made(run_dir, monkeypatch, said):
    monkeypatch.setattr(TorchProbe, "sample_weights", lambda *_: 1 / 0)
    toy.train(run_dir, 40)
    assert "ZeroDivisionError" in verdict(run_dir).not_checked["not_updating"]
    assert "no_gradient" in verdict(run_dir).checked
    assert len(said("HealthCheck drops")) == 1
