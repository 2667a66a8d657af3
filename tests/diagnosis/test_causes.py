"""Each cause, on the benchmark's faults, and what must not be blamed."""

import functools
import gc
from dataclasses import replace

import pytest
import torch

import stepwatch as sw
from benchmarks.causes import faults, instabilities, parts
from benchmarks.health.trainers import loop
from stepwatch.diagnosis import history
from stepwatch.verdict.glance import Glance
from tests.support import toy
from tests.support.faults import BadWeights, SteadyJob, incidents


def diagnosed(run_dir):
    return [each for each in incidents(run_dir) if "cause" in each["evidence"]]


def run_fault(name, run_dir, steps):
    fault = faults.FAULTS[name]
    replace(fault, case={**fault.case, "steps": steps}).run("loop", 1, run_dir, seed=0)
    return [each["evidence"] for each in diagnosed(run_dir)]


def test_a_jump_of_one_groups_rate_is_given_with_both_values(run_dir):
    found = run_fault("One group's rate 200 times", run_dir, 85)
    assert {each["cause"] for each in found} == {"learning_rate"}
    jump = {"step": faults.AT + 1, "group": 1, "before": 0.01, "after": 2.0}
    assert found[0]["lr_jump"] == pytest.approx(jump)
    assert found[0]["suspect_samples"] == []


def test_a_harmless_warm_restart_is_not_blamed_for_later_trouble(run_dir):
    model = toy.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40)
    data = [(x, y + 30 * (step >= 50)) for step, (x, y) in enumerate(toy.batches(1) * 66)]
    toy.train(run_dir, 66, model=model, optimizer=optimizer, scheduler=scheduler, data=data)
    assert {each["evidence"]["cause"] for each in diagnosed(run_dir)} == {"unknown"}


def test_a_warm_up_is_blamed_at_the_rate_of_the_first_bad_step(run_dir):
    first = run_fault("Warm-up to too high a rate", run_dir, 200)[0]
    assert first["cause"] == "learning_rate"
    assert first["unstable_lr"] in toy.values(run_dir, "lr/group0")[70:]


def test_growing_logits_are_named_with_their_module_and_not_blamed_on_samples(run_dir):
    found = run_fault("Growing attention weights", run_dir, 140)
    assert {(e["cause"], e["instability"], e["module"]) for e in found} == {
        ("instability", "attention_logit", "blocks.0")
    }
    assert "QK-norm" in found[0]["advice"]
    assert "logit_growth" in [each["evidence"].get("check") for each in incidents(run_dir)]


def test_a_run_without_a_warm_up_is_told_so_and_a_wrong_sign_is_not(run_dir, tmp_path):
    first = run_fault("No warm-up", run_dir, 12)[0]
    assert (first["check"], first["instability"], first["lr"]) == ("blow_up", "no_warmup", 2.0)
    ascent = functools.partial(torch.optim.AdamW, maximize=True)
    loop(replace(instabilities.TRAINING, optimizer=ascent, lr=0.03, steps=60), tmp_path / "up", 0)
    assert "blow_up" in [each["evidence"].get("check") for each in incidents(tmp_path / "up")]
    assert not any("warm-up, and was" in each["message"] for each in incidents(tmp_path / "up"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Resume with another rate", "lr was 0.01 and is now 1.0"),
        ("Resume with other preprocessing", "the data differs"),
    ],
)
def test_trouble_at_a_resume_says_what_changed(run_dir, name, change):
    first = run_fault(name, run_dir, 90)[0]
    assert (first["cause"], first["resumed_at"]) == ("restart", 70)
    assert first["because"].endswith(f"the resume at step 70, where {change}")


def test_damage_without_evidence_stays_unknown_through_the_rollback(host, run_dir):
    callbacks = [BadWeights([47]), sw.SpikeGuard(), sw.Rollback(every=20)]
    host.run(SteadyJob(steps=60), run_dir, callbacks=callbacks)
    found = diagnosed(run_dir)
    assert found == incidents(run_dir)
    assert found[-1]["kind"] == "rollback"
    assert {each["evidence"]["cause"] for each in found} == {"unknown"}


def test_parameters_are_ranked_against_their_own_usual_norms(run_dir):
    class Scales(sw.Callback):
        def on_gradients(self, run):
            run.model.net[0].bias.grad.fill_(0.5 if run.step == 50 else 0.01)
            run.model.net[-1].weight.grad.fill_(10.0 if run.step == 50 else 1.0)
            run.model.net[0].weight.grad.fill_(0.1)
            run.model.net[-1].bias.grad.fill_(0.1)

    model = toy.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    toy.train(run_dir, 52, model=model, optimizer=optimizer, callbacks=[Scales()])
    (found,) = (each["evidence"] for each in diagnosed(run_dir))
    assert found["suspect_parameters"][:2] == ["net.0.bias", "net.3.weight"]
    assert list(found["times_usual_norm"].values()) == pytest.approx([50, 10, 1, 1], rel=1e-4)


def test_the_record_is_bounded_and_holds_no_batch(run_dir):
    class Counts(sw.Callback):
        def on_step_end(self, run):
            if run.step in (1200, 1600):
                gc.collect()
                kinds = [type(each) for each in gc.get_objects()]
                counts.append((kinds.count(history.Step), kinds.count(torch.Tensor)))

    counts = []
    toy.train(run_dir, 1600, callbacks=[Counts()])
    assert counts[0][0] == counts[1][0] == 128 + 64
    assert counts[1][1] <= counts[0][1] + 8


def test_the_closer_look_changes_no_weight_and_leaves_no_hook(run_dir):
    def train(**options):
        torch.manual_seed(0)
        model = parts.Transformer()
        data = [tuple(each[key][None] for key in each) for each in parts.counting(8)]
        toy.train(run_dir, 34, model=model, data=data, **options)
        return model

    watched = train()
    assert Glance(run_dir).checks["logit_growth"].state == "passed"
    assert toy.same_weights(watched, train(defaults=False))
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in watched.modules())
