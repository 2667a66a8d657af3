import pytest

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.support.hosts import deepspeed
from tests.support.hosts.job import Job, TinyLM
from tests.support.hosts.reference import assert_rows, expected_rows

pytestmark = pytest.mark.deepspeed

MODULE = "tests.hosts.deepspeed.two_ranks"
stages = pytest.mark.parametrize("stage", ["zero1", "zero2", "zero3"])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("zero"), MODULE)


@stages
def test_under_fp16_the_norm_is_unscaled_and_the_weights_are_the_same(launch, stage):
    assert launch.results(f"fp16-{stage}") == [True, True]
    first, expected = sw.read_metrics(launch.folder / f"fp16-{stage}")[0], expected_rows(Job())[0]
    for key in ("train/loss", "grad/norm"):
        assert first[key] == pytest.approx(expected[key], rel=0.01)


@stages
def test_a_nan_in_bf16_leaves_nothing_behind(launch, stage):
    assert launch.results(f"nan_in_bf16-{stage}") == [[3], [3]]


@pytest.mark.parametrize("name", ["watched", "trainer"])
def test_a_resumed_run_rolls_back_to_a_checkpoint(launch, name):
    assert launch.results(f"back-{name}") == [[[20]]] * 2


def test_a_layer_that_gets_no_gradient_is_found(launch):
    findings = [each["evidence"] for each in sw.read_incidents(launch.folder / "frozen_layer")]
    (found,) = (each for each in findings if each.get("check") == "no_gradient")
    assert set(found["parameters"]) == {"up.weight", "up.bias"}


def test_a_save_that_fails_on_one_rank_ends_the_run_with_its_cause(tmp_path):
    with pytest.raises(AssertionError, match=r"rank 1 could not save under DeepSpeed .*No space"):
        Launch(tmp_path, MODULE, "full_disk")


@pytest.mark.parametrize("way", [deepspeed.observed, deepspeed.watched, deepspeed.trainer])
@pytest.mark.parametrize("options", [{"accumulate": 4}, {"clip": None}])
def test_one_process_gives_the_numbers_of_the_reference(way, options, run_dir, said):
    way.run(job := Job(**options), run_dir, callbacks=[sw.GradMonitor(True)])
    assert_rows(run_dir, expected_rows(job))
    assert said() == []


def test_settings_that_contradict_the_engines_are_refused():
    engine, optimizer, *_ = deepspeed.prepare(Job(accumulate=2), TinyLM())
    for options, cause in [
        ({"accumulate": 4}, "gradient_accumulation_steps=2"),
        ({"clip_norm": 9.0}, "gradient_clipping, which is 1.5"),
    ]:
        with pytest.raises(sw.ConfigError, match=cause):
            sw.Watch(engine, optimizer, **options)
    with pytest.raises(sw.ConfigError, match="must be one engine"):
        sw.observe(engine.module, optimizer)
