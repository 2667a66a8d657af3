"""Real GRPO, PPO and a GAN: the guards leave them alone, and catch a collapse of the reward."""

import pytest

from benchmarks.online_learning import are_equal, gan, grpo, ppo
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.support import toy
from tests.support.faults import incidents

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("train", "options", "objective"),
    [
        (grpo, {"steps": 80}, ["reinforcement", "it is a GRPOTrainer"]),
        (
            ppo,
            {"steps": 320, "logs_return": False},
            ["reinforcement", "the model made rollouts before its first update"],
        ),
        (gan, {"steps": 400}, ["adversarial", "two optimizers step in turn"]),
    ],
    ids=["GRPO", "PPO", "GAN"],
)
def test_a_healthy_run_keeps_every_bit(run_dir, train, options, objective):
    assert are_equal(train(0, None, **options)[0], train(0, run_dir, **options)[0])
    assert (Glance(run_dir).objective, judge(Glance(run_dir)).health) == (objective, "healthy")
    assert len(toy.values(run_dir, "reward")) == (80 if train is grpo else 0)


def test_a_wrecked_policy_is_rolled_back_although_its_return_shows_late(run_dir):
    _, episode_length = ppo(0, run_dir, wrecked_at=640, steps=928)
    divergence, rollback = incidents(run_dir)
    assert divergence["evidence"]["metric"] == "episode_return"
    assert rollback["evidence"]["restored_step"] < 640
    assert episode_length > 100  # A wrecked policy lasts for 9 steps.
