"""The two promises: what was written against a release, or stored with it, keeps working."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app
from tests.release import jobs, names
from tests.support import toy
from tests.support.hosts import EVERY_HOST, params

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python.json"))
# The release's own source marks the first three as internal. The last takes an engine object.
NEVER_PUBLIC = {
    "run.hears_of_batches_late",
    "run.outputs",
    "run.stopwatch",
    "stepwatch:Preemption.leave",
}
# The released default was a fault: a loop without epochs saved nothing until its end.
CORRECTED_DEFAULTS = {"stepwatch:CheckpointSaver": "save_interval="}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def stopped_run(release, trainer):
    return shutil.copytree(release / trainer / "run", Path("run").absolute(), symlinks=True)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("trainer", EVERY_HOST)
def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(release, trainer):
    run_dir, job = stopped_run(release, trainer), getattr(jobs, trainer)
    rows_before = sw.read_metrics(run_dir)
    weights = job(run_dir, steps := jobs.Steps())

    # Another CPU rounds differently. A lost momentum or data position is off by 0.01 or more.
    expected = json.loads((release / trainer / "expected.json").read_text())["weights"]
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(job("unbroken", jobs.Steps()), expected, rtol=0, atol=1e-5)
    assert (steps.seen, steps.epoch_ends) == (list(range(1, 13)), [4, 8, 12])
    starts = toy.manifest(run_dir)["starts"]
    assert [(each["step"], each["end_step"]) for each in starts] == [(0, 6), (6, 12)]
    assert starts[-1]["resume"]["state"] == "unchecked"  # It has no fingerprint.
    rows = sw.read_metrics(run_dir)
    assert rows[:5] == rows_before[:5]
    assert [row["train/samples"] for row in rows] == list(range(8, 97, 8))
    assert json.loads(command("status", run_dir, "--json"))["step"] == 12
    assert command("verify", run_dir).count("ok") == 4


@pytest.mark.parametrize("trainer", ["loop", "huggingface", "lightning", "composer", "mindspore"])
def test_a_stopped_run_is_read_and_reported_on(release, trainer):
    run_dir = stopped_run(release, trainer)
    assert list(toy.series(run_dir, "grad/norm")) == [1, 2, 3, 4, 5, 6]
    note, preemption = sw.read_incidents(run_dir)
    assert (note["step"], note["evidence"]) == (2, {"answer": 42})
    assert (preemption["step"], preemption["kind"]) == (6, "preemption")
    assert "ep1-ba6" in str(sw.latest_checkpoint(run_dir))
    status = json.loads(command("status", run_dir, "--json"))
    assert (status["state"], status["step"]) == ("preempted", 6)
    recorded = json.loads((release / trainer / "expected.json").read_text())["status"]
    assert recorded.keys() <= status.keys()
    for key in ("name", "health", "incidents", "metrics"):  # The others are prose.
        assert status[key] == recorded[key]
    command("report", run_dir)
    assert "own incident." in (run_dir / "report.html").read_text()


def assert_still_callable(recorded, present):
    """Every argument keeps its name, its default and its position. New ones are optional."""
    for name, before in recorded.items():
        if name in NEVER_PUBLIC:
            continue
        assert name in present
        if before is None or before[:2] == ["value", "names=None"]:  # Python's own, of an enum.
            continue
        now = present[name]
        if start := CORRECTED_DEFAULTS.get(name):
            before, now = (
                [start if a.startswith(start) else a for a in each] for each in (before, now)
            )
        positional = before[: before.index("*")] if "*" in before else before
        assert now[: len(positional)] == positional, name
        assert set(before) <= set(now), name
        assert all("=" in each or "*" in each for each in set(now) - set(before)), name


def test_every_python_name_is_still_there(release):
    recorded = json.loads((release / "python.json").read_text())
    assert_still_callable(recorded, names.look_up(recorded))


@pytest.mark.parametrize("trainer", params("lightning", "composer", "mindspore"))
def test_every_adapter_takes_the_same_arguments(release, trainer):
    recorded = json.loads((release / trainer / "adapters.json").read_text())
    assert_still_callable(recorded, names.look_up(recorded))


def test_every_yaml_key_is_still_there(release):
    assert set((release / "yaml_keys.txt").read_text().split()) - set(names.yaml_keys()) == set()


def test_every_command_and_flag_is_still_there(release):
    present = names.command_line()
    for name, flags in json.loads((release / "command_line.json").read_text()).items():
        assert flags.items() <= present[name].items()


def test_every_metric_key_and_member_of_a_run_is_still_there(release):
    for listed, present in zip(("metric_keys", "run_members"), names.of_a_run(), strict=True):
        recorded = set((release / f"{listed}.txt").read_text().split())
        assert recorded - NEVER_PUBLIC - set(present) == set()
