import itertools
import random
import socket

import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.support import toy
from tests.support.faults import BadLoss, FlipsBit, States, incidents, outline
from tests.support.hosts.job import Job


def trained(host, job, run_dir, *callbacks):
    states = States()
    host.run(job, run_dir, callbacks=[*callbacks, states])
    return states


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 2, "noisy": True, "shuffle": True}, {"precision": "fp16", "evaluate_every": 2}],
    ids=["accumulation", "fp16"],
)
def test_a_sound_run_stays_bit_identical(host, tmp_path, options):
    job, ours, theirs = Job(dropout=0.3, seed=1, **options), tmp_path / "a", tmp_path / "b"
    assert (
        trained(host, job, ours, sw.RerunGuard(every=1)).after == trained(host, job, theirs).after
    )
    assert toy.values(ours, "guard/reruns") == [0, 0, 1, 2, 3, 4]
    for key in ("train/loss", "grad/norm", "train/samples"):
        assert toy.values(ours, key) == toy.values(theirs, key) != []
    assert not incidents(ours)


@pytest.mark.parametrize(("attempt", "in_gradient"), [(1, False), (2, True)])
def test_a_flipped_bit_is_found_and_not_applied(host, tmp_path, run_dir, attempt, in_gradient):
    job, flip = Job(dropout=0.01, seed=1), FlipsBit(4, attempts=[attempt], in_gradient=in_gradient)
    sound = trained(host, job, tmp_path / "sound").after
    assert trained(host, job, run_dir, flip, sw.RerunGuard(every=4)).after == sound
    (incident,) = incidents(run_dir)
    expected = {"cause": "hardware", "ranks": [0], "node": socket.gethostname(), "device": "cpu"}
    assert (incident["step"], incident["action"]) == (4, "rerun")
    assert incident["evidence"].items() >= expected.items()
    verdict = judge(Glance(run_dir))
    assert (verdict.health, verdict.did) == (
        "attention",
        ["Replaced 1 corrupt result with a rerun's."],
    )


def test_without_the_guard_that_bit_changes_the_weights(host, tmp_path):
    sound = trained(host, Job(), tmp_path / "a").after
    assert trained(host, Job(), tmp_path / "b", FlipsBit(4)).after != sound


def test_a_bad_batch_gives_the_same_result_and_is_left_to_the_other_guards(host, run_dir):
    host.run(Job(), run_dir, callbacks=[BadLoss([4]), sw.RerunGuard()])
    assert outline(run_dir) == [(4, "nonfinite", "skip")]
    assert incidents(run_dir)[0]["evidence"].items() >= {"cause": "data", "rerun": "same"}.items()
    assert toy.values(run_dir, "guard/reruns")[-1] == 1


def test_a_device_that_keeps_failing_has_its_step_skipped(host, run_dir):
    flip = FlipsBit(5, bit=26, attempts=[1, 2, 3, 4])
    assert trained(host, Job(), run_dir, flip, sw.RerunGuard(every=1)).unchanged == [5]
    assert outline(run_dir) == [(5, "spike", "skip")]
    assert incidents(run_dir)[0]["evidence"]["cause"] == "hardware"


def test_buffers_and_a_batch_that_the_loop_edits_are_as_without_reruns(tmp_path):
    def train(*callbacks):
        model = toy.Regressor(dropout=0.2)
        model.net.insert(1, nn.BatchNorm1d(8))
        _, watch = toy.watch(
            tmp_path / str(len(callbacks)), model, callbacks=callbacks, accumulate=2
        )
        updates = 0
        with watch:
            for x, y in watch.batches(toy.batches(9), epochs=1):
                watch.backward(model(x.add_(torch.rand(4)), y))
                updates += watch.step()
        assert updates == 5
        return model

    assert toy.same_weights(train(sw.RerunGuard(every=1)), train())
    assert toy.values(tmp_path / "1", "guard/reruns")[-1] == 3


def noisy_run(run_dir, error_of_call):
    model, calls = toy.Regressor(), itertools.count(1)
    model.net.register_forward_hook(lambda _, __, out: out + error_of_call(next(calls)))
    toy.train(run_dir, 12, model=model, callbacks=[sw.RerunGuard(every=1)])


def test_rounding_noise_is_no_corruption_but_what_lies_beyond_it_is(tmp_path):
    noise = 1e-5 * torch.randn(100, generator=torch.Generator().manual_seed(0))
    noisy_run(tmp_path / "a", lambda call: noise[call])
    assert not incidents(tmp_path / "a")
    noisy_run(tmp_path / "b", lambda call: noise[call] + 0.1 * (call == 13))
    (incident,) = incidents(tmp_path / "b")
    assert 0 < incident["evidence"]["noise"] < incident["evidence"]["difference"] / 100


def test_a_generator_of_the_models_own_is_not_taken_for_a_faulty_device(run_dir, said):
    own = torch.Generator().manual_seed(0)
    noisy_run(run_dir, lambda _: 3 * torch.randn((), generator=own))
    assert not incidents(run_dir)
    assert said("RerunGuard runs no more steps again, because the step has a random generator")


@pytest.mark.parametrize("state", ["generator", "counter", "hidden"])
def test_a_step_with_a_state_of_its_own_accuses_no_device(run_dir, said, state):
    own, hidden = random.Random(0), torch.zeros(())
    model, watch = toy.watch(run_dir, callbacks=[sw.RerunGuard(every=3)])
    with watch:
        for count, (x, y) in enumerate(watch.batches(toy.batches(60), epochs=1)):
            if state == "generator":
                x = x.flip(0) if own.random() < 0.15 else x
            elif state == "hidden":
                x, hidden = x + hidden, x.mean()
            loss = model(x, y)
            watch.backward(
                loss + model.net(x).mean() if state == "counter" and count == 10 else loss
            )
            watch.step()
    assert "hardware" not in [each["evidence"].get("cause") for each in incidents(run_dir)]
    assert len(said("say nothing about the device")) == 1


def test_a_loop_without_batches_is_told_that_no_step_can_run_again(run_dir, said):
    model, watch = toy.watch(run_dir, callbacks=[sw.RerunGuard(every=1)])
    with watch:
        for batch in toy.batches(5):
            watch.backward(model(*batch))
            assert watch.step()
    assert said("does not take one batch from watch.batches()")
