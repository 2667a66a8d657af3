"""The rules on made-up curves, whose truth is known."""

import json

import numpy as np
import pytest

from stepwatch.guards.rules.detector import MAX_SPIKES_IN_A_ROW, Detector
from stepwatch.guards.rules.window import Window
from stepwatch.replay.alarms import Point, find_alarms

STEPS = np.arange(3000)


@pytest.fixture(params=range(3))
def chance(request):
    return np.random.default_rng(request.param)


def healthy(chance):
    loss = 2.5 + 6 * np.exp(-STEPS / 200) + chance.normal(0, 0.04, len(STEPS))
    return loss, (0.3 + 2 * np.exp(-STEPS / 100)) * chance.lognormal(0, 0.1, len(STEPS))


def points(loss, norm=None):
    norms = [None] * len(loss) if norm is None else norm.tolist()
    return [Point(step, *each) for step, each in enumerate(zip(loss.tolist(), norms, strict=True))]


def alarms(loss, norm=None):
    return [(alarm.step, alarm.kind) for alarm in find_alarms(points(loss, norm))]


def spikes(loss, norm):
    detector = Detector()
    return [point.step for point in points(loss, norm) if detector.observe(*point[:4]).spike]


def wandering(chance, memory):
    values = [0.0]
    for shock in chance.normal(0, (1 - memory**2) ** 0.5, len(STEPS) - 1):
        values.append(memory * values[-1] + shock)
    return np.array(values)


def test_a_window_gives_numpys_quantiles(chance):
    window, values = Window(21), chance.integers(0, 10, 200).tolist()
    for count, value in enumerate(values, start=1):
        window.add(value)
        if count >= 21:
            assert window.median == np.median(values[count - 21 : count])
            assert window.quantile(0.9) == np.quantile(values[count - 21 : count], 0.9)


def rollbacks(seed, harder_by, wrecks=()):
    """Whether each rollback found wrecked weights, and how many were judged needless.

    The loss is the squared error of 64 samples, so its noise grows with it.
    """
    noise, detector = np.random.default_rng(seed).chisquare(64, 1000) / 6400, Detector()
    found, is_wrecked = [], False
    for step, loss in enumerate(noise * np.where(STEPS[:1000] < 400, 1, harder_by), start=1):
        is_wrecked |= step in wrecks
        if detector.observe(step, loss * (8 if is_wrecked else 1), None).divergence:
            found.append(is_wrecked)
            detector.rolled_back(0.01 * (harder_by if found[1:] else 1))
            is_wrecked = False
    return found, detector.loss.needless_rollbacks


@pytest.mark.parametrize("harder_by", [3, 10, 100])
def test_harder_data_with_more_noise_costs_one_needless_rollback(harder_by):
    assert [rollbacks(seed, harder_by) for seed in range(20)] == [([False], 1)] * 20


def test_wrecked_weights_are_still_found_soon_after_harder_data():
    outcomes = [rollbacks(seed, 10, wrecks=(460, 800)) for seed in range(20)]
    assert outcomes == [([False, True, True], 1)] * 20


@pytest.mark.parametrize(
    ("first_loss", "rates", "is_needless"),
    [
        (1.0, np.arange(1, 9) / 50, True),  # In a warm-up, it was only an easy batch.
        (1.0, np.ones(8), False),
        (3.0, np.ones(8), True),
        (3.0, np.full(8, 30.0), False),  # It may have been a hard batch, and then a blow-up.
    ],
)
def test_a_trial_goes_by_how_far_the_restored_weights_have_moved(first_loss, rates, is_needless):
    detector = Detector()
    for step in range(1, 500):
        if detector.observe(step, (1 if step < 300 else 3) + step % 2 / 100, None, 1.0).divergence:
            break
    detector.rolled_back(1.0)
    trial = zip([first_loss, *[3.0] * 7], rates.tolist(), strict=True)
    for later, (loss, rate) in enumerate(trial, start=step + 1):
        state, detector = json.loads(json.dumps(detector.state_dict())), Detector()
        detector.load_state_dict(state)
        divergence = detector.observe(later, loss, None, rate).divergence
        assert divergence is None or later == step + 8
    assert detector.loss.needless_rollbacks == is_needless


HARMLESS = {
    "falling": lambda c: healthy(c)[0],
    "hard batches": lambda c: healthy(c)[0] + 2.0 * (STEPS % 211 == 100),
    "drops at epochs": lambda c: 1.2 - 0.35 * (STEPS // 1000) + c.normal(0, 0.03, 3000),
    "negative": lambda c: -5 - STEPS / 1000 + c.normal(0, 0.3, 3000),
    "through zero": lambda c: 1 - STEPS / 1500 + c.normal(0, 0.05, 3000),
    "around zero": lambda c: c.normal(0, 0.01, 3000),
    "wandering around zero": lambda c: 0.1 * wandering(c, 0.8),
    "a policy's drift": lambda c: -0.25 * np.exp(-STEPS / 1500) + c.normal(0, 0.01, 3000),
    "solved": lambda c: 2 * np.exp(-STEPS / 100) + 1e-4 * c.lognormal(0, 1.5, 3000),
    "tiny and creeping up": lambda c: 2 * np.exp(-STEPS / 50) + 1e-6 * STEPS,
    "very noisy": lambda c: c.exponential(1, 3000),
    "two tasks": lambda c: np.where(c.random(3000) < 0.4, 3, 1) + c.normal(0, 0.1, 3000),
    "constant": lambda c: np.ones(3000),
    "zero": lambda c: np.zeros(3000),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_losses_raise_no_alarm(chance, name):
    assert alarms(HARMLESS[name](chance)) == []


def test_widely_scattered_and_vanishing_norms_raise_no_alarm(chance):
    loss = healthy(chance)[0]
    assert alarms(loss, chance.lognormal(0, 1, 3000) * (STEPS % 3 > 0)) == []
    assert alarms(loss, np.exp(-STEPS / 300) * chance.lognormal(0, STEPS / 1500)) == []


def test_each_spike_is_found_and_none_hides_the_next(chance):
    loss, norm = healthy(chance)
    norm[[500, 530, 1500, 1501, 1504]] *= [1000, 5, 5, 8, 5]
    loss[2000] *= 4
    assert spikes(loss, norm) == [500, 530, 1500, 1501, 1504, 2000]
    assert alarms(loss, norm) == [(step, "spike") for step in (500, 530, 1500, 2000)]


@pytest.mark.parametrize("start", [300, 1000, 2500])
@pytest.mark.parametrize("offset", [0, -10])
def test_a_rise_is_found_once_and_in_time(chance, start, offset):
    loss = healthy(chance)[0] * (1 + np.clip((STEPS - start) / 200, 0, 1)) + offset
    ((step, kind),) = alarms(loss)
    assert kind == "divergence"
    assert start < step <= start + 100


def test_the_baseline_does_not_follow_a_slow_rise_and_each_rise_is_an_episode(chance):
    loss = 3 + chance.normal(0, 0.04, 3000) + 0.8 * np.clip((STEPS % 1000 - 300) / 600, 0, 1)
    loss[STEPS % 1000 > 900] -= 0.8
    assert [step // 1000 for step, kind in alarms(loss) if kind == "divergence"] == [0, 1, 2]


@pytest.mark.parametrize("factor", [4, 100])
def test_a_lasting_shift_becomes_the_new_normal(chance, factor):
    loss, norm = healthy(chance)
    loss[1000:] *= factor
    norm[1000:] *= factor
    norm[2000] *= 10
    *early, late = spikes(loss, norm)
    assert early == list(range(1000, 1000 + len(early)))
    assert 5 < len(early) <= MAX_SPIKES_IN_A_ROW
    assert late == 2000
    assert [kind for _, kind in alarms(loss, norm)] == ["spike", "divergence", "spike"]


def test_norms_that_keep_growing_are_not_skipped_for_ever(chance):
    loss, norm = healthy(chance)
    norm[1000:1100] *= 10.0 ** (np.arange(1, 101) ** 1.2)
    assert len(spikes(loss, norm)) == MAX_SPIKES_IN_A_ROW


def test_a_rare_task_with_large_gradients_is_learned_to_be_normal(chance):
    loss, norm = healthy(chance)
    norm[500::40] *= 6
    norm[2501] *= 100
    assert spikes(loss, norm) == [*range(500, 900, 40), 2501]


def test_a_loss_that_starts_from_zero_does_not_blow_up_by_growing():
    assert alarms(1e-4 * STEPS[:30] ** 2.0) == []


def test_a_corrupt_batch_never_becomes_normal(chance):
    loss, norm = healthy(chance)
    norm[300::60] *= 1000
    assert spikes(loss, norm) == list(range(300, 3000, 60))


@pytest.mark.parametrize("start", [6, 15, 20, 31, 45])
def test_a_blow_up_in_the_first_steps_is_found(chance, start):
    loss = 3 + chance.normal(0, 0.1, 500)
    loss[start:] *= 10
    assert [step for step, kind in alarms(loss) if kind == "divergence"] == [start + 2]


@pytest.mark.parametrize(("peak", "expected"), [(1, []), (30, ["divergence"])])
def test_a_warm_restart_excuses_a_rise_and_a_rate_never_seen_does_not(chance, peak, expected):
    rate = (1 + np.cos(np.pi * (STEPS % 600) / 600)) / 2
    loss = 0.5 + np.roll(rate * 0.8 ** (STEPS // 600), 1) + chance.normal(0, 0.02, 3000)
    loss[0] = loss[1]
    rate[2400:] *= peak
    curve = [each._replace(rate=float(rate[each.step])) for each in points(loss)]
    assert [alarm.kind for alarm in find_alarms(curve)] == expected


def test_the_verdicts_survive_a_resume_at_any_step(chance):
    loss, norm = (each[:700] for each in healthy(chance))
    loss[400:] *= np.linspace(1, 3, 300)
    norm[[200, 201, 450]] *= 20
    unbroken, resumed = Detector(), Detector()
    for point in points(loss, norm):
        state, resumed = json.loads(json.dumps(resumed.state_dict(), allow_nan=False)), Detector()
        resumed.load_state_dict(state)
        rate = 1 - point.step % 150 / 200
        assert resumed.observe(*point[:3], rate) == unbroken.observe(*point[:3], rate)
        assert resumed.raised_since == unbroken.raised_since


@pytest.mark.parametrize(("later", "diverges"), [(0.01, False), (0.5, True)])
def test_a_loss_that_has_reached_0_may_leave_it_a_little(later, diverges):
    loss = np.where(STEPS[:400] < 300, np.maximum(0, 1 - STEPS[:400] / 10), later)
    assert any(each.kind == "divergence" for each in find_alarms(points(loss))) == diverges
