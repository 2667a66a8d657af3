"""The checks on made-up curves, whose truth is known, whole and thinned."""

import json

import numpy as np
import pytest

from stepwatch.health.curves import Curves

STEPS = np.arange(1, 3001)
FALLING = 1 + 3 * np.exp(-STEPS / 300)


def jitter(seed, size=0.05):
    return np.random.default_rng(seed).lognormal(0, size, len(STEPS))


def findings(loss=FALLING, norm=1.0, rate=1e-3, score=None, *, every=1, seed=0, restarts=False):
    """The step and the evidence of each finding."""
    loss, norm = loss * jitter(seed), norm * jitter(seed + 10, 0.3)
    curves, found = Curves(), {}
    for step, *values in np.stack(np.broadcast_arrays(STEPS, loss, norm, rate), 1)[
        every - 1 :: every
    ]:
        curves.total_steps = len(STEPS)
        curves.add(step := int(step), *map(float, values))
        if score is not None and step % 100 == 0:
            curves.add_evaluation(step, float(score[step - 1]))
        if step == len(STEPS):
            curves.judge(is_final=True)
        for name, outcome in curves.outcomes(None).items():
            if outcome.state == "open":
                found.setdefault(name, (step, outcome.evidence))
        if restarts and step % 70 == 0:
            state, curves = json.loads(json.dumps(curves.state_dict())), Curves()
            curves.load_state_dict(state)
    return found


RUINED = [
    ("blow_up", {"loss": np.minimum(1.4 * 1.01**STEPS, 2372)}),
    ("blow_up", {"loss": np.where(STEPS < 30, 1.4, 8)}),
    ("norm_growth", {"norm": 1.003**STEPS}),
    ("loss_collapse", {"loss": np.where(STEPS < 700, FALLING, 0)}),
    ("loss_collapse", {"loss": 0 * STEPS}),
    ("not_learning", {"loss": 2.3 + 0 * STEPS}),
    (
        "not_learning",
        {"loss": 2.3 + np.where(STEPS // 2 == 1, 200, (STEPS > 1) * 3 * np.exp(-STEPS / 4))},
    ),
    ("zero_lr", {"rate": 0.9**STEPS}),
    ("zero_lr", {"rate": np.maximum(0, 1 - STEPS / 1000)}),
    ("overfitting", {"score": FALLING + np.maximum(0, STEPS - 900) / 1000}),
]
HEALTHY = {
    "a plateau": {"loss": np.maximum(1, 4 - STEPS / 30), "score": 1.2 * jitter(5)},
    "slow progress": {"loss": 2 - STEPS / 15_000},
    "a descent to 0": {"loss": np.maximum(0, 1 - STEPS / 1000)},
    "a loss that is rounded to 0": {"loss": np.round(np.exp(-STEPS / 100), 4)},
    "a late start": {"loss": np.where(STEPS < 1000, 0.69, 0.69 * np.exp((1000 - STEPS) / 300))},
    "leaving a plateau": {"norm": np.minimum(1e-5 * 1.01**STEPS, 1)},
    "a rate that ends at 0": {"rate": np.maximum(0, 1 - STEPS / 2800)},
    "a negative loss": {"loss": FALLING - 8},
    "heavy noise": {"loss": FALLING * jitter(7, 1.5)},
    "both losses rise a little": {"loss": FALLING + STEPS / 9000, "score": FALLING + STEPS / 9000},
}


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize(("check", "curve"), RUINED, ids=[name for name, _ in RUINED])
def test_a_ruined_curve_gets_its_finding_and_no_other(check, curve, every):
    assert list(findings(**curve, every=every)) == [check]


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_gets_none(name, every):
    assert findings(**HEALTHY[name], every=every) == {}


@pytest.mark.parametrize(("check", "curve"), RUINED[1::2])
def test_restarts_change_nothing(check, curve):
    assert findings(**curve, restarts=True) == findings(**curve)


def test_overfitting_names_the_best_step():
    _, evidence = findings(**RUINED[-1][1])["overfitting"]
    assert evidence["best_step"] == 900


def test_an_explosion_is_found_within_its_first_steps():
    step, evidence = findings(np.where(STEPS < 3, 1.4, 300))["blow_up"]
    assert (step, evidence["first_loss"]) == (5, pytest.approx(1.4, rel=0.1))


def blow_ups(level):
    """Of 60 runs whose loss is the squared error of four samples."""
    noises = (np.random.default_rng(seed).chisquare(4, len(STEPS)) for seed in range(60))
    return sum("blow_up" in findings(level * each) for each in noises)


def test_easy_first_batches_do_not_make_a_noisy_plateau_a_blow_up():
    assert blow_ups(1.0) == 0


def test_a_later_rise_is_found_in_the_same_noise():
    assert blow_ups(np.where(STEPS < 500, 1, 5)) >= 54  # Some begin with a high loss by chance.
