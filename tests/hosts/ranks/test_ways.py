import math

import pytest

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.hosts.ranks.ways import layouts
from tests.support import toy
from tests.support.hosts import WAYS
from tests.support.hosts.job import Job
from tests.support.hosts.reference import assert_rows, expected_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=WAYS.params)
def launch(request, tmp_path_factory):
    launched = Launch(tmp_path_factory.mktemp("way"), "tests.hosts.ranks.ways", request.param)
    launched.layouts = layouts(request.param)
    return launched


def test_two_ranks_give_the_numbers_of_one_process_in_float64(launch):
    for parallel in launch.layouts:
        assert_rows(launch.folder / f"parity-{parallel}", expected_rows(Job()))


def test_the_weights_are_those_of_the_unwatched_script_and_the_run_is_not_accused(launch):
    for name in (f"harmless-{a}-{b}" for a in launch.layouts for b in ("32", "bf16")):
        assert launch.results(name) == [True, True], name
        assert sw.read_incidents(launch.folder / name) == [], name


def test_a_nan_and_a_spike_leave_nothing_behind_and_a_divergence_is_undone(launch):
    for name in (f"faults-{parallel}" for parallel in launch.layouts):
        assert launch.results(name) == [{"unchanged": [3, 42], "is_restored": True}] * 2, name
        nan, spike, *_, rollback = sw.read_incidents(launch.folder / name)
        assert (nan["kind"], nan["step"], nan["rank"]) == ("nonfinite", 3, 1)
        assert (spike["kind"], spike["step"], spike["rank"]) == ("spike", 42, 1)
        assert rollback["evidence"]["restored_step"] == 20
        losses = toy.series(launch.folder / name, "train/loss")
        assert math.isnan(losses[3])
        assert losses[60] < 1.2 * losses[1]
