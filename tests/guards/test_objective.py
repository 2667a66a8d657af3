"""Runs whose loss is no measure of quality, and guarded metrics."""

import math
import random

import pytest
import torch

import stepwatch as sw
from stepwatch.guards.rules.detector import Detector
from stepwatch.guards.rules.metric import MetricLevel
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.support import toy
from tests.support.faults import BadLoss, SteadyJob, incidents, outline


class Shows(sw.Callback):
    """Gives the loss another value, and keeps its gradient."""

    def __init__(self, value):
        self._value = value

    def on_loss(self, run, loss):
        return loss - loss.detach() + self._value(run.step)


class Logs(sw.Callback):
    def __init__(self, **metrics):
        self._metrics = metrics

    def on_step_end(self, run):
        run.log({key: value(run.step) for key, value in self._metrics.items()})


@pytest.mark.parametrize("objective", ["reinforcement", "adversarial"])
def test_a_rising_loss_is_no_divergence_under_a_named_objective(host, run_dir, objective):
    callbacks = [BadLoss(list(range(40, 70)), 4.0), sw.SpikeGuard(), sw.Rollback()]
    host.run(SteadyJob(steps=65), run_dir, callbacks=callbacks, objective=objective)
    verdict = judge(Glance(run_dir))
    assert (outline(run_dir), verdict.health) == ([], "healthy")
    assert verdict.not_checked["divergence"].startswith(f"the objective is {objective}")


def test_an_unknown_objective_is_refused(run_dir):
    with pytest.raises(sw.ConfigError, match="did you mean 'reinforcement'"):
        toy.watch(run_dir, objective="reinforcment")


@pytest.mark.parametrize(
    ("callback", "objective"),
    [
        (Shows(lambda step: (step - 1) / 100), "reinforcement"),
        (Shows(lambda step: math.sin(step * step)), "reinforcement"),
        (Logs(episode_return=float), "reinforcement"),
        (Logs(g_loss=float, d_loss=float), "adversarial"),
        (Shows(lambda step: 2 - step / 8 + 0.4 * (-1) ** step), None),
        (Logs(**{"rewards/accuracies": float, "mean_reward": float}), None),
    ],
    ids=["from 0", "signs", "return", "players", "a likelihood", "preferences"],
)
def test_the_numbers_give_the_objective_away_and_a_resume_remembers(run_dir, callback, objective):
    toy.train(run_dir, 30, callbacks=[callback, sw.CheckpointSaver()])
    toy.train(run_dir, 31, callbacks=[sw.CheckpointSaver()])
    starts = toy.manifest(run_dir)["starts"]
    assert [each.get("objective", [None])[0] for each in starts] == [objective] * 2


def test_a_named_objective_beats_the_numbers(run_dir):
    toy.train(run_dir, 10, callbacks=[Logs(reward=float)], objective="supervised")
    assert Glance(run_dir).objective[0] == "supervised"


def test_two_runs_that_step_in_turn_are_a_gan(tmp_path):
    players = [toy.watch(tmp_path / name) for name in "gd"]
    for batch in toy.batches(8):
        for model, watch in players:
            watch.backward(model(*batch))
            watch.step()
    for _, watch in players:
        watch.close()
        assert Glance(watch.run_dir).objective[0] == "adversarial"


def test_a_step_with_signal_is_no_spike_but_an_explosion_is():
    detector, norms = Detector(), [1e-6] * 200 + [3.0, 1e-6, 8.0, 1e-6, 500.0]
    spikes = [spike.value for norm in norms if (spike := detector.observe_norm_alone(norm))]
    assert spikes == [500.0]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("chance", [0.02, 0.5, 0.95])
def test_a_noisy_reward_does_not_collapse_until_it_does(seed, chance):
    draw, metric = random.Random(seed), MetricLevel("reward", is_higher_better=True)

    def collapses(steps, chance):
        rewards = ((step, sum(draw.random() < chance for _ in range(4)) / 4) for step in steps)
        return [step for step, reward in rewards if metric.observe(step, reward)]

    assert collapses(range(1, 3000), chance) == []
    assert len(collapses(range(3000, 3040), 0)) == (chance > 0.1)


def test_a_metric_that_no_weights_mend_costs_only_the_trial(run_dir):
    error = Logs(error=lambda step: 1 / step + 5 * (step > 130))
    callbacks = [error, sw.SpikeGuard(monitor="error", mode="min"), sw.Rollback()]
    toy.train(run_dir, 220, callbacks=callbacks, objective="adversarial")
    assert [each["action"] for each in incidents(run_dir)] == ["rollback", "rollback", "rebase"]
    assert toy.values(run_dir, "guard/rollbacks")[-1] == 0


def test_a_collapse_that_is_dated_before_all_snapshots_restores_the_oldest(run_dir):
    class Rarely(sw.Callback):
        def on_step_end(self, run):
            if run.step % 60 == 0:
                run.log({"reward": float(run.step < 1300)})

    toy.train(run_dir, 1700, callbacks=[Rarely(), sw.Rollback(every=20)])
    assert [each["action"] for each in incidents(run_dir, "rollback")] == ["rollback"]


def test_a_guarded_metric_that_never_appears_is_reported(run_dir):
    toy.train(run_dir, 8, callbacks=[Logs(score=float), sw.SpikeGuard(monitor="scor")])
    assert "did you mean 'score'" in incidents(run_dir, "callback")[0]["message"]


def test_repeated_divergences_are_folded_and_close_when_the_loss_is_back(run_dir):
    def swings(step):
        return 1 + step % 3 / 100 + (step > 100 and 50 <= step % 100 < 65) * 0.8

    model = toy.Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    options = {"callbacks": [Shows(swings), sw.SpikeGuard("warn")], "defaults": False}
    toy.train(run_dir, 1000, model=model, optimizer=optimizer, **options)
    reported = [e["evidence"] for e in incidents(run_dir) if e["evidence"]["rule"] == "divergence"]
    assert [each.get("repeats", 0) + 1 for each in reported] == [1, 3, 2]
    assert judge(Glance(run_dir)).health == "recovered"
