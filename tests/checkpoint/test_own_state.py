"""Each rank gets its own state back."""

import pytest

from stepwatch.backends.torch.state.safe_dcp import tensor_metadata
from tests.checkpoint.own_state import kinds, samples_seen
from tests.hosts.ranks.launch import Launch
from tests.support.crashes import last_resume, resume_incidents
from tests.support.hosts import HOSTS
from tests.support.hosts.job import SAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("own"), "tests.checkpoint.own_state", "two")


def assert_exact(launch, name):
    results = launch.results(name)
    assert [each["resumed"] for each in results] == [each["unbroken"] for each in results]
    assert resume_incidents(launch.folder / name) == []
    assert last_resume(launch.folder / name)["verified_steps"] == 2
    return [each["resumed"] for each in results]


@pytest.mark.parametrize("name", ["cursor", "data_module"])
def test_a_position_in_the_data(launch, name):
    assert [position for position, _ in assert_exact(launch, name)] == [24, 1024]


@pytest.mark.parametrize("name", HOSTS.params)
def test_weights_and_optimizer_state(launch, name):
    for kind in kinds(name):
        first, second = assert_exact(launch, f"{name}-{kind}")
        assert (first != second) == (kind == "expert")


def test_what_all_ranks_share_is_stored_once(launch):
    keys = tensor_metadata(launch.folder / "loop-expert/checkpoints/latest")
    own = [key for key in keys if key.startswith("rank1/")]
    assert own
    assert all("up.bias" in key for key in own)


@pytest.mark.parametrize("name", HOSTS.params)
def test_each_sample_is_seen_once_an_epoch_on_fewer_ranks(launch, name):
    run_dir = launch.folder / f"{name}-shrinks"
    seen = [each for rank in launch.results(run_dir.name) for each in rank["samples"]["5"]]
    seen += [
        each for step in samples_seen(HOSTS[name], run_dir)["samples"].values() for each in step
    ]
    assert sorted(seen) == list(range(SAMPLES))
    (incident,) = resume_incidents(run_dir)
    assert incident["evidence"]["changed"]["world_size"] == [2, 1]


def test_zeros_state_moves_to_the_rank_that_now_needs_it(launch):
    assert sum(len(each["updates"]) for each in launch.results("zero-shrinks")) == 6
    alone = Launch(launch.folder, "tests.checkpoint.own_state", "one", ranks=1)
    assert alone.results("zero-shrinks")[0]["updates"] == [8] * 6
