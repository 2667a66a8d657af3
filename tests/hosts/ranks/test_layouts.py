import math

import pytest

import stepwatch as sw
from tests.engine import late
from tests.hosts.ranks.launch import Launch
from tests.hosts.ranks.layouts import LAYOUTS
from tests.support import toy
from tests.support.hosts.job import Job
from tests.support.hosts.reference import assert_rows, expected_rows
from tests.support.processes import python, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("two"), "tests.hosts.ranks.layouts")


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("four"), "tests.hosts.ranks.layouts", ranks=4)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS[2] if name != "fsdp1_flat"])
def test_norms_and_counts_are_global_on_two_ranks(two, layout):
    assert_rows(two.folder / layout, expected_rows(Job()))


@pytest.mark.parametrize("layout", LAYOUTS[4])
def test_a_replica_counts_once_on_a_2_by_2_mesh(four, layout):
    assert_rows(four.folder / layout, expected_rows(Job()))


def test_tensor_parallelism_in_lightning(two):
    assert_rows(two.folder / "lightning_tensor_parallel", expected_rows(Job(clip=None)))


def test_our_collective_leaves_nothing_for_gloos_threads_that_could_hang_a_fork(two):
    ours, plain = zip(*two.results("entries_into_python"), strict=True)
    assert ours == (0, 0)
    assert sum(plain) > 0


def test_flat_parameters_are_reported_by_their_units(two):
    expected = expected_rows(Job())
    for row in expected:
        norms = {key: row.pop(key) for key in list(row) if key.startswith("grad_norm/")}
        for unit in ("up.", "down.", ""):
            inside = [norms.pop(key) for key in list(norms) if key.startswith(f"grad_norm/{unit}")]
            row[f"grad_norm/{unit}_flat_param"] = math.hypot(*inside)
    assert_rows(two.folder / "fsdp1_flat", expected)


def test_a_partial_gradient_is_summed_before_its_norm_is_taken(two):
    assert toy.values(two.folder / "partial_gradient", "grad/norm") == [5]


def test_a_streams_remainder_is_reduced(two):
    first, second = two.results("stream_with_remainder")
    assert first == second
    assert toy.values(two.folder / "stream_with_remainder", "train/samples") == [24, 40]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [("different_models", "different parameters"), ("unusable_folder", "cannot use")],
)
def test_a_refusal_reaches_every_rank(two, scenario, message):
    assert [message in result for result in two.results(scenario)] == [True, True]


def test_incidents_of_all_ranks_are_merged(two):
    found = sw.read_incidents(two.folder / "incidents")
    assert [(each["step"], each["rank"]) for each in found] == [(1, 1), (2, 0)]


def test_a_crash_on_one_rank_is_recorded_and_ends_the_job(run_dir, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import signal, torch
from tests.support import toy
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun might be quicker than gloo's error.
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.Regressor())
_, watch = toy.watch({str(run_dir)!r}, model)
with watch:
    for batch in watch.batches(toy.batches(12)):
        assert (torch.distributed.get_rank(), watch.clock.step) != (1, 7), "bad shard"
        watch.backward(model(*batch))
        watch.step()
""")
    assert torchrun("job.py", check=False).returncode != 0
    assert list(toy.series(run_dir, "grad/norm")) == list(range(1, 8))
    first = sw.read_incidents(run_dir)[0]
    assert (first["kind"], first["rank"], first["step"]) == ("crash", 1, 8)
    assert "bad shard" in first["message"]


def test_a_process_group_destroyed_too_early_is_no_crash(run_dir, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import torch
from tests.support import toy
torch.distributed.init_process_group("gloo")
with toy.watch({str(run_dir)!r})[1] as watch:
    watch.log({{"a": 1}})
    torch.distributed.destroy_process_group()
""")
    assert "Destroy it after" in torchrun("job.py").stderr
    assert (toy.values(run_dir, "a"), sw.read_incidents(run_dir)) == ([1], [])


def test_ddp_spawn_fits_tests_and_records_a_workers_crash(tmp_path):
    python("-m", "tests.hosts.ranks.spawn", tmp_path)
    expected = expected_rows(Job())
    assert_rows(tmp_path / "fit", expected)
    assert sw.read_metrics(tmp_path / "fit")[-1].keys() >= {"train/loss", "eval/test_loss", "late"}
    assert "ZeroDivisionError" in sw.read_incidents(tmp_path / "crash")[0]["message"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_step_waits_once_or_not_at_all_and_both_give_the_same(two, layout):
    for on_time, one_step_late in two.results(f"late_under_{layout}"):
        late.assert_same(on_time, one_step_late)


def test_under_fsdp_a_rank_holds_only_its_shard_while_it_accumulates(two):
    assert two.results("gradient_held") == [[0.5, 1.0]] * 2


def test_messages_of_any_length_and_maxima_reach_every_rank(two):
    sizes = [{}, {"0": 0}, {"0": 3, "1": 54}, {"0": 55, "1": 1}, {"0": 1, "1": 5000}]
    expected = [[*sizes, {"0": 200, "1": 900}], [1, 0, -math.inf]]
    assert two.results("collectives") == [expected] * 2


def test_a_crash_keeps_the_row_and_the_incident_of_a_step_whose_results_were_late(two):
    folder = two.folder / "crash_after_a_late_nan"
    assert toy.values(folder, "guard/skipped") == [0] * 7 + [1]
    (incident,) = [each for each in sw.read_incidents(folder) if each["kind"] != "crash"]
    assert (incident["step"], incident["kind"], incident["rank"]) == (8, "nonfinite", 1)
