import functools

import pytest

import stepwatch as sw
from tests.guards.ranks import SLOW
from tests.hosts.ranks.launch import Launch
from tests.monitors import ranks as monitors
from tests.support import toy
from tests.support.hosts import HOSTS, loop
from tests.support.hosts.job import Job
from tests.support.hosts.reference import assert_rows, expected_rows

pytestmark = pytest.mark.slow

parallel = pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return functools.cache(
        lambda name: Launch(tmp_path_factory.mktemp(name), "tests.hosts.ranks.any_host", name)
    )


@pytest.fixture(scope="module", params=HOSTS.params)
def launch(request, launched):
    return launched(request.param)


@parallel
def test_two_ranks_give_the_numbers_of_one_process_with_the_whole_batch(launch, parallel):
    assert_rows(launch.folder / f"parity-{parallel}", expected_rows(Job()))


@parallel
def test_watching_adds_one_collective_to_a_usual_step_and_changes_no_weight(launch, parallel):
    for result in launch.results(f"cost-{parallel}"):
        # Every fifth step adds one for the maxima and, with new keys, two for their names.
        # HealthCheck compares the ranks in steps 8 and 16.
        more = {7: 3, 8: 2, 12: 3, 16: 2, 17: 3, 22: 3}
        assert result["added"] == [1 + more.get(step, 0) for step in range(2, 23)]
        assert result["same"]


@parallel
def test_every_rank_receives_the_same_reduced_metrics_at_the_same_step(launch, parallel):
    first, second = (result["heard"] for result in launch.results(f"cost-{parallel}"))
    assert first == second
    assert [step for step, _, _ in first] == list(range(1, 23))
    assert max(heard_at - step for step, heard_at, _ in first) == 7
    for (step, _, metrics), row in zip(
        first, sw.read_metrics(launch.folder / f"cost-{parallel}"), strict=True
    ):
        expected = {"mean": 1.5, "sum": 3, "max": -1, "only/0": step, "only/1": step}
        assert metrics.items() >= expected.items()
        assert [key for key in metrics if key.startswith("new/")] == [f"new/{step}"] * (step >= 9)
        assert row.items() >= metrics.items()


@parallel
def test_a_request_on_one_rank_is_carried_out_by_all_on_the_same_step(launch, parallel):
    expected = {"unchanged": [2, 4], "rollback": [3], "save": [5], "last": 6}
    assert launch.results(f"requests-{parallel}") == [expected] * 2
    assert toy.values(launch.folder / f"requests-{parallel}", "guard/skipped") == [0, 1, 0, 1, 0, 0]


def test_evaluation_is_averaged_and_one_ranks_stop_holds_at_its_end(launch, run_dir):
    first, second = launch.results("evaluation")
    assert first == second
    loop.run(Job(steps=4, evaluate_every=2), run_dir)
    for key in ("eval/loss", "train/loss"):
        assert toy.series(launch.folder / "evaluation", key) == pytest.approx(
            toy.series(run_dir, key), rel=1e-5
        )


def test_wall_clock_schedules_follow_rank_zeros_clock(launch):
    shared = [[3, 5, 8], [1, 4, 7]]
    assert launch.results("wall_clock") == [[*shared, []], [*shared, [4, 8]]]


@parallel
def test_a_fault_on_one_rank_is_named_and_all_act_on_the_same_step(launch, parallel):
    run_dir = launch.folder / f"faults-{parallel}"
    expected = {"unchanged": [3, 6, 42, 48, 49, 50, 51], "is_restored": True}
    assert launch.results(f"faults-{parallel}") == [expected] * 2
    nan, inf, spike, *_, rollback = found = sw.read_incidents(run_dir)
    assert [each["step"] for each in found] == [3, 6, 42, 48, 57, 57]
    assert nan["rank"] == spike["rank"] == 1
    assert "the loss was nan on rank 1" in nan["message"]
    assert nan["evidence"]["batches"] == [str(run_dir / "artifacts/nonfinite/step3-rank1.pt")]
    assert inf["evidence"]["parameters"] == ["up.bias"]
    assert rollback["evidence"]["suspect_checkpoints"] == [str(run_dir / "checkpoints/ep12-ba50")]


def test_all_ranks_give_up_together(launch):
    first, second = launch.results("give_up")
    assert "Skipped steps 1 to 10" in first
    assert "Skipped steps 1 to 10" in second
    assert len(sw.read_incidents(launch.folder / "give_up")) == 1


def test_ranks_on_either_side_of_a_threshold_stop_together(launch):
    assert toy.manifest(launch.folder / "early_stop")["starts"][0]["end_step"] == 4


@pytest.mark.parametrize(("parallel", "cause"), SLOW)
def test_the_slow_rank_is_named_with_its_cause(launch, parallel, cause):
    (incident,) = sw.read_incidents(launch.folder / f"slow-{parallel}-{cause}")
    assert (incident["kind"], incident["rank"]) == ("straggler", 1)
    assert incident["evidence"]["cause"] == ("data" if cause == "data" else "compute")


@parallel
@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_ranks_local_values_are_those_of_one_process_on_its_data(launch, parallel, accumulate):
    name = f"state-{parallel}-{accumulate}"
    monitors.check(launch.folder / name, launch.results(name))


@parallel
def test_gradients_that_a_hook_enlarges_are_clipped(launch, parallel):
    for applied in launch.results(f"edits-{parallel}"):
        assert applied == pytest.approx([50.0] * 3, rel=1e-5)
    # The norm of edited shards is unknown, so whether they were clipped is not logged.
    clipped = toy.values(launch.folder / f"edits-{parallel}", "grad/clipped")
    assert clipped == ([1, 1, 1] if parallel == "ddp" else [])


@parallel
def test_all_ranks_learn_of_a_commit_on_the_same_step_soon_after_it(launch, parallel):
    first, second = launch.results(f"commits-{parallel}")
    assert first == second
    (heard_at, *checkpoint, ranks), last = first
    location = launch.folder / f"commits-{parallel}" / "checkpoints" / "ep0-ba2"
    assert (checkpoint, ranks, last[1]) == ([2, str(location), False, True], 2, 60)
    assert heard_at < 60


def test_keys_that_are_not_due_do_not_travel(launch):
    sizes, _ = launch.results("packets")
    assert max(sizes[:10]) > 2000 > 5 * max(sizes[10:])
    assert sw.read_metrics(launch.folder / "packets")[0]["rare/999"] == 1000


def test_local_values_do_not_depend_on_the_other_ranks_labels(launched):
    launch = launched("huggingface")  # No other trainer weights ranks by their labels.
    for rank, expected in enumerate(launch.results("label_shares")):
        (row,) = sw.read_metrics(launch.folder / "label_shares", rank=rank)
        assert [row["local_loss"], row["device_local_norm"]] == pytest.approx(expected, rel=1e-4)


@parallel
def test_a_bad_sample_is_told_from_a_flipped_bit_on_one_rank(launch, parallel):
    assert launch.results(f"causes-{parallel}") == [True, True]
    found = sw.read_incidents(launch.folder / f"causes-{parallel}")
    (flipped,) = (each for each in found if each["evidence"]["cause"] == "hardware")
    assert (flipped["step"], flipped["rank"], flipped["evidence"]["ranks"]) == (4, 1, [1])
    found.remove(flipped)
    assert {(e["evidence"]["cause"], e["evidence"]["suspect_samples"][0]) for e in found} == {
        ("data", 21)
    }


def test_drift_without_a_majority_is_rolled_back(launch):
    first, second = launch.results("drift")
    assert first == second
    finding, rollback = sw.read_incidents(launch.folder / "drift")
    assert finding["evidence"]["check"] == "replica_drift"
    assert rollback["evidence"]["restored_step"] == 0
