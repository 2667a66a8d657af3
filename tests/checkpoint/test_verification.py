"""Steps that are done again after a crash are compared with the first time."""

import math
from dataclasses import replace

import pytest

from stepwatch.checkpoint.step_log import Comparison, StepRecord, noise_floor
from tests.checkpoint.hidden_state import KINDS
from tests.support import toy
from tests.support.crashes import crash, last_resume, resume_incidents, saving
from tests.support.hosts import loop
from tests.support.hosts.job import Job


@pytest.mark.parametrize("kind", KINDS)
def test_hidden_state_is_told_with_what_differs_first(host, run_dir, kind):
    hide, what = KINDS[kind]

    def train(crashes_after=None):
        job, model = Job(steps=8, seed=1), host.Model()
        hide(model, job)
        host.run(job, run_dir, model=model, callbacks=saving(5, crashes_after))

    crash(train, 7)
    train()
    (incident,) = resume_incidents(run_dir)
    assert incident["evidence"]["exact"] is False
    assert incident["evidence"]["differs"] == [what]
    assert incident["step"] == (7 if kind.startswith("slow_weights") else 6)
    assert ("state=" in incident["message"]) == (host is loop)


NOISY = Job(steps=12, dropout=0.3, shuffle=True)
EXACT = {
    "accumulating": replace(NOISY, accumulate=2),
    "evaluating": replace(NOISY, evaluate_every=3),
    "scaled": replace(NOISY, precision="fp16"),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_resumes_are_verified_and_raise_no_incident(host, run_dir, said, name):
    """Each launch ends one step after a save, so the next one repeats that step."""
    job = replace(EXACT[name], steps=20, seed=1)
    unbroken = host.run(job, run_dir.with_name("unbroken")).model
    for saved in range(2, 20, 2):
        crash(host.run, replace(job, seed=saved - 1), run_dir, callbacks=saving(2, saved + 1))
    resumed = host.run(replace(job, seed=99), run_dir, callbacks=saving(2)).model

    assert toy.same_weights(unbroken, resumed)
    assert resume_incidents(run_dir) == []
    records = [each["resume"] for each in toy.manifest(run_dir)["starts"][1:]]
    assert [(r["state"], r["verified_steps"], r["deviation"]) for r in records] == [
        ("verified", 1, 0)
    ] * 9
    assert len(said("verified on 1 step")) == 9
    assert said("be exact") == []


def test_a_second_resume_is_compared_with_the_launch_that_saved(run_dir):
    """Two resumes agree with each other even if both have lost the same state."""

    def train(crashes_after=None):
        job, model = Job(steps=8), loop.Model()
        KINDS["annealing_counter"][0](model, job)
        loop.run(job, run_dir, model=model, callbacks=saving(5, crashes_after))

    crash(train, 7)
    crash(train, 7)
    train()
    assert last_resume(run_dir)["differs"] == "loss"


def test_a_resume_with_no_step_to_repeat_claims_only_its_state(run_dir, said):
    crash(loop.run, Job(), run_dir, callbacks=saving(3, 3))
    loop.run(Job(), run_dir, callbacks=saving(3))
    assert last_resume(run_dir) == {"state": "verified", "verified_steps": 0, "put_back": []}
    assert said("verified on") == []
    assert len(said("state outside the checkpoint is not checked")) == 1


def test_a_torn_step_log_is_used_up_to_the_tear(run_dir):
    crash(loop.run, Job(steps=9), run_dir, callbacks=saving(5, 8))
    (log,) = (run_dir / ".steps").iterdir()
    log.write_bytes(log.read_bytes()[:-9])
    loop.run(Job(steps=9), run_dir, callbacks=saving(5))
    assert last_resume(run_dir)["verified_steps"] == 2
    assert resume_incidents(run_dir) == []


def first_difference(deviations, floor):
    comparison = Comparison()
    for step, deviation in enumerate(deviations, 1):
        before = StepRecord(step, 1.0, 2.0, 3.0, [0.1])
        if found := comparison.compare(before, before._replace(loss=2 + 2 * deviation), floor):
            return found.step
    return None


@pytest.mark.parametrize(
    ("deviations", "step"),
    [
        ([0, 1e-4, 5e-4, 1e-3, 3e-3], None),
        ([0.02], 1),
        ([1e-5, 1e-5, 1e-5, 0.02], 4),
        ([0, math.nan], 2),
    ],
    ids=["noise that grows", "wrong at once", "a jump", "NaN"],
)
def test_a_gpus_noise_is_allowed_and_a_jump_is_not(deviations, step):
    assert first_difference(deviations, noise_floor("a GPU", "bfloat16")) == step


def test_a_cpu_is_allowed_less_noise():
    assert first_difference([1e-4], noise_floor(None, None)) == 1
