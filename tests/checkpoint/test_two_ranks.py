import json

import pytest

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.hosts import HOSTS, loop
from tests.support.hosts.job import Job
from tests.support.hosts.reference import assert_rows, expected_rows

pytestmark = pytest.mark.slow


def alone(run_dir, steps):
    loop.run(Job(steps=steps), run_dir, callbacks=[sw.GradMonitor(True), sw.CheckpointSaver()])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    alone(folder / "reshard", 2)
    return Launch(folder, "tests.checkpoint.two_ranks")


def test_a_run_goes_from_one_rank_to_two_and_back(launch):
    alone(launch.folder / "reshard", 7)
    assert [start["world_size"] for start in toy.manifest(launch.folder / "reshard")["starts"]] == [
        1,
        2,
        1,
    ]
    assert_rows(launch.folder / "reshard", expected_rows(Job(steps=7)))
    changes = [each["evidence"]["changed"] for each in sw.read_incidents(launch.folder / "reshard")]
    assert [each["world_size"] for each in changes] == [[1, 2], [2, 1]]


@pytest.mark.parametrize("name", HOSTS.params)
def test_the_commit_waits_for_a_slow_rank(launch, name):
    assert launch.results(f"slow-{name}") == [None, None]
    assert sw.latest_checkpoint(launch.folder / f"slow-{name}")
    assert len(list(launch.folder.glob(f"slow-{name}/checkpoints/latest/stepwatch-rank*"))) == 2


@pytest.mark.parametrize("name", HOSTS.params)
def test_one_ranks_failure_commits_nothing_and_all_learn_of_it(launch, name):
    first, second = launch.results(f"failing-{name}")
    assert first == second
    assert "on rank 1, OSError: [Errno 5]" in first
    assert [each.name for each in launch.folder.glob(f"failing-{name}/checkpoints/*")] == [
        ".stepwatch-lock"
    ]


def test_the_ranks_share_the_verification_and_never_wait_long_in_one_collective(launch):
    (first, (rounds,)), (second, _) = launch.results("slow disk")
    manifest = json.loads(
        (launch.folder / "slow disk/checkpoints/ep0-ba2/manifest.json").read_text()
    )
    assert first and second and sorted(first + second) == sorted(manifest["files"])
    assert rounds >= 2
