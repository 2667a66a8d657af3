import json

import pytest

from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.faults import incidents

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("health"), "tests.health.ranks", ranks=3).folder


@pytest.mark.parametrize("compared", ["batches", "losses"])
def test_the_ranks_that_read_the_same_data_are_named(folder, compared):
    (finding,) = incidents(folder / f"same_{compared}", "finding")
    assert finding["evidence"] == {"check": "same_data", "ranks": [0, 2], "compared": compared}


def test_one_flipped_bit_is_found_with_its_parameter_and_rank(folder):
    (finding,) = incidents(folder / "flipped_bit", "finding")
    assert finding["evidence"] == {"check": "replica_drift", "parameters": ["still"], "ranks": [2]}
    assert (finding["step"], finding["rank"]) == (128, 2)


def test_replicas_of_a_shard_are_compared(folder):
    (finding,) = incidents(folder / "sharded_replicas", "finding")
    assert (finding["evidence"]["parameters"], finding["rank"]) == (["net.0.bias"], 1)


@pytest.mark.parametrize(
    ("name", "state"),
    [("experts", "passed"), ("reduced_by_hand", "passed"), ("sharded", "unchecked")],
)
def test_a_ranks_own_weights_are_no_drift(folder, name, state):
    assert incidents(folder / name, "finding") == []
    checks = Glance(folder / name).checks
    assert (checks["replica_drift"].state, checks["not_updating"].state) == (state, "passed")


def test_a_finding_on_one_rank_reaches_the_verdict(folder):
    (finding,) = incidents(folder / "eval_mode_on_one_rank", "finding")
    assert (finding["evidence"]["check"], finding["rank"]) == ("eval_mode", 1)
    assert Glance(folder / "eval_mode_on_one_rank").checks["eval_mode"].state == "open"


def test_a_rank_that_has_drifted_takes_the_weights_of_the_majority(folder):
    finding, repair = incidents(folder / "majority")
    assert (finding["evidence"]["ranks"], repair["action"]) == ([0], "repair")
    (bias,) = {(folder / f"majority/bias{rank}").read_text() for rank in range(3)}
    assert json.loads(bias) == pytest.approx(toy.Regressor().net[0].bias.tolist(), abs=0.02)
    verdict = judge(Glance(folder / "majority"))
    assert verdict.did == [f"Gave all ranks the weights of the majority at step {repair['step']}."]
    assert not verdict.findings[0]["open"]
