import sys
from pathlib import Path

import pytest

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.hosts import deepspeed
from tests.support.hosts.job import Job, TinyLM
from tests.support.hosts.reference import assert_rows, expected_rows
from tests.support.processes import ROOT, free_port, python, torchrun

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


def test_the_example_and_an_unedited_engine_under_run(run_dir):
    example = ROOT / "examples/deepspeed_loop.py"
    torchrun(example)
    losses = toy.values("runs/deepspeed_loop", "train/loss")
    assert min(losses[-10:]) < 0.2

    Path("bare.py").write_text(
        example.read_text().partition("with sw.Watch")[0].replace("import stepwatch as sw", "")
        + "for x, y in loader:\n"
        + "    engine.backward(nn.functional.cross_entropy(engine(x), y))\n"
        + "    engine.step()\n"
    )
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    python(
        "-m",
        "stepwatch",
        "run",
        "--run-dir",
        run_dir,
        "--",
        sys.executable,
        *launcher,
        "--master-addr=127.0.0.1",
        "bare.py",
    )
    assert toy.values(run_dir, "train/loss") == losses[:64]
    assert toy.values(run_dir, "train/samples")[-1] == 4096
