"""The path on which a step does not wait for its GPU. Here the CPU stands in for that."""

import contextlib
import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import stepwatch as sw
from tests.engine import late
from tests.support import toy, waits
from tests.support.hosts import HOSTS, loop, params
from tests.support.hosts.job import Job


@pytest.mark.parametrize("name", params("loop", "huggingface", "lightning", "accelerate.watched"))
def test_both_paths_give_the_same_weights_rows_and_incidents(name, run_dir):
    late.assert_same(*late.both_ways(HOSTS[name], run_dir))


@pytest.mark.parametrize("precision", ["32", "bf16", "fp16"])
def test_reading_each_number_at_once_on_a_cpu_changes_no_row(tmp_path, precision):
    job = Job(accumulate=4, precision=precision)
    loop.run(job, tmp_path / "at once")
    with waits.running_ahead(False):
        loop.run(job, tmp_path / "together")
    for key in ("train/loss", "grad/norm", "train/tokens"):
        at_once, together = (toy.series(tmp_path / name, key) for name in ("at once", "together"))
        assert at_once == together and len(at_once) == job.steps


class Listens(sw.Callback):
    def on_step_end(self, run):
        pass


class Meddles(sw.NonFiniteGuard):
    def on_step_end(self, run):
        super().on_step_end(run)


class Patient(Listens):
    def results_needed(self, run):
        return "later"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fused": False}, 1),
        ({"precision": "fp16"}, 1),
        ({"callbacks": [Listens()]}, 1),
        ({"callbacks": [Meddles()]}, 1),
        ({"callbacks": [sw.SpikeGuard()]}, 1),
        ({"callbacks": [sw.CheckpointSaver(save_interval="1e9tok")]}, 1),
        ({"clip": None}, 0),
        ({"fused": False, "callbacks": [sw.NonFiniteGuard("warn")]}, 0),
        ({"callbacks": [Patient(), sw.HangWatchdog(), sw.Preemption()]}, 0),
        ({"callbacks": [sw.CheckpointSaver(save_interval=50, monitor="eval/loss")]}, 0),
    ],
)
def test_a_step_waits_once_only_if_something_needs_its_results(run_dir, options, expected):
    found = late.outcome(loop, run_dir, steps=79, **options)["waits"]
    assert found[:7] == [expected] * 7


def fused(model, cls=torch.optim.AdamW, **options):
    return cls(model.parameters(), lr=0.01, fused=True, **options)


GUARDED = {"defaults": False, "callbacks": [sw.NonFiniteGuard(), sw.SpeedMonitor()]}


def test_the_device_skips_although_the_first_parameter_group_is_empty(run_dir):
    model = toy.Regressor()
    optimizer = torch.optim.AdamW([{"params": []}, {"params": model.parameters()}], fused=True)
    with waits.running_ahead():
        toy.train(run_dir, 12, model=model, optimizer=optimizer, data=with_nan(9), **GUARDED)
    assert toy.values(run_dir, "guard/skipped") == [step == 9 for step in range(1, 13)]
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_step_without_a_backward_pass_is_the_same_on_both_paths(tmp_path):
    def train(is_late):
        model = toy.Regressor()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        _, watch = toy.watch(tmp_path / str(is_late), model, optimizer, **GUARDED)
        with waits.running_ahead(is_late), watch:
            for step, batch in enumerate(watch.batches(toy.batches(12)), start=1):
                if step != 9:
                    watch.backward(model(*batch))
                watch.step()
        logged = [toy.series(tmp_path / str(is_late), k) for k in ("train/loss", "guard/skipped")]
        return toy.digest(model), logged

    assert train(True) == train(False)


def with_nan(step, count=12):
    data = toy.batches(count)
    data[step - 1][0][0] = math.nan
    return data


@pytest.mark.parametrize(
    "options", [{}, {"cls": torch.optim.SGD, "momentum": 0.9}, {"cls": torch.optim.Adagrad}]
)
def test_the_loop_sees_true_counts_and_decisions(tmp_path, options):
    def train(is_late):
        model, seen = toy.Regressor(), []
        _, watch = toy.watch(tmp_path / str(is_late), model, fused(model, **options), **GUARDED)
        with waits.running_ahead(is_late), watch:
            for batch in watch.batches(with_nan(8)):
                watch.backward(model(*batch))
                seen.append((watch.step(), watch.clock.samples))
        return toy.digest(model), seen

    (weights, seen), (late_weights, late_seen) = train(False), train(True)
    assert seen == [(step != 8, 4 * step) for step in range(1, 13)]
    assert isinstance(late_seen[7][0], torch.Tensor)
    assert (late_weights, late_seen) == (weights, seen)


def test_a_resume_is_exact_and_verified(tmp_path):
    def train(name, steps):
        model = toy.Regressor(dropout=0.2)
        callbacks = [sw.NonFiniteGuard(), sw.SpeedMonitor(), sw.CheckpointSaver(save_interval=8)]
        options = {"model": model, "optimizer": fused(model), "callbacks": callbacks}
        with waits.running_ahead():
            toy.train(tmp_path / name, steps, data=with_nan(8, 30), defaults=False, **options)
        return toy.digest(model), toy.values(tmp_path / name, "train/samples")

    train("resumed", 16)
    (tmp_path / "resumed/checkpoints/ep0-ba16/suspect.txt").write_text("As if it were lost.")
    assert train("resumed", 24) == train("unbroken", 24)
    assert toy.manifest(tmp_path / "resumed")["starts"][1]["resume"]["verified_steps"] == 8


def test_a_crash_keeps_the_last_steps_row_and_leaves_the_optimizer_clean(run_dir):
    model = toy.Regressor()
    _, watch = toy.watch(run_dir, model, optimizer := fused(model), **GUARDED)
    with waits.running_ahead(), pytest.raises(ZeroDivisionError), watch:
        for batch in watch.batches(with_nan(8)):
            watch.backward(model(*batch))
            watch.step()
            1 / (8 - watch.clock.step)
    assert toy.values(run_dir, "guard/skipped") == [0] * 7 + [1]
    assert [each["kind"] for each in sw.read_incidents(run_dir)] == ["nonfinite", "crash"]
    assert not hasattr(optimizer, "found_inf")


def test_a_skip_that_comes_too_late_is_not_claimed(run_dir, said):
    class Forgetful(Patient):
        @sw.read_only
        def on_before_update(self, run):
            if run.step == 8:
                run.request_skip("a whim", unanimous=True)

        def results_needed(self, run):
            return "later"

    model = toy.Regressor()
    options = {"model": model, "optimizer": fused(model), "defaults": False}
    with waits.running_ahead():
        toy.train(run_dir, 10, callbacks=[sw.NonFiniteGuard(), Forgetful()], **options)
    assert toy.values(run_dir, "guard/skipped") == [0] * 10
    assert len(said("a step was not skipped (a whim)")) == 1


def test_an_observed_loop_waits_once(run_dir):
    assert late.outcome(HOSTS["observed"], run_dir, steps=79)["waits"][:7] == [1] * 7


def has_expanded_buffer(model, optimizer, undo):
    model.register_buffer("bank", torch.ones(1, 4).expand(8, 4))


def grows_a_buffer(model, optimizer, undo):
    model.register_buffer("bank", torch.ones(1, 4))
    model.register_forward_pre_hook(lambda m, a: setattr(m, "bank", torch.cat([m.bank, a[0]])))


def keeps_its_input(model, optimizer, undo):
    model.register_buffer("bank", torch.ones(4))
    model.register_forward_pre_hook(lambda m, a: setattr(m, "bank", a[0][0]))


def replaces_a_large_buffer_for_a_nan(model, optimizer, undo):
    def replace(model, args):
        if args[0].isnan().any():
            model.bank = model.bank * math.nan

    model.register_buffer("bank", torch.ones(20_000))
    model.register_forward_pre_hook(replace)


def unfreezes_in_the_bad_step(model, optimizer, undo):
    def unfreeze(model, args):
        if args[0].isnan().any():
            model.requires_grad_(True)

    late_ones = list(model.net[0].requires_grad_(False).parameters())
    optimizer.param_groups[0]["params"] = list(model.net[-1].parameters())
    optimizer.add_param_group({"params": late_ones})
    model.register_forward_pre_hook(unfreeze)


def decay(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.99)


def has_a_global_hook(model, optimizer, undo):
    undo.enter_context(register_optimizer_step_post_hook(decay))


def wraps_step(model, optimizer, undo):
    optimizer.step = lambda step=optimizer.step: (step(), decay(optimizer))


@pytest.mark.parametrize(
    "oddity",
    [
        *(has_expanded_buffer, grows_a_buffer, keeps_its_input, replaces_a_large_buffer_for_a_nan),
        *(unfreezes_in_the_bad_step, has_a_global_hook, wraps_step),
    ],
)
def test_a_skip_leaves_the_same_state_on_both_paths(tmp_path, oddity):
    def train(is_late):
        model, data = toy.Regressor(), with_nan(8)
        optimizer = fused(model, torch.optim.SGD, momentum=0.9)
        with waits.running_ahead(is_late), contextlib.ExitStack() as undo:
            oddity(model, optimizer, undo)
            options = {"model": model, "optimizer": optimizer, "data": data, **GUARDED}
            toy.train(tmp_path / str(is_late), 12, **options)
        assert toy.values(tmp_path / str(is_late), "guard/skipped") == [0] * 7 + [1] + [0] * 4
        return model.state_dict(), optimizer.state_dict()["state"], data

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0, equal_nan=True)
