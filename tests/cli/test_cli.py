import json
import math
from pathlib import Path

import jsonschema
import pytest

import stepwatch as sw
from stepwatch.config.registry import CALLBACKS, SINKS
from stepwatch.utils.configurable import fields_of
from tests.support import toy
from tests.support.processes import python


def stepwatch(*arguments, **options):
    return python("-m", "stepwatch", *arguments, **options)


@pytest.mark.slow
def test_the_demo_learns_and_ends_with_a_summary(run_dir):
    output = stepwatch("demo", "--run-dir", run_dir, "--steps", 40).stdout
    losses = toy.values(run_dir, "train/loss")
    assert len(losses) == 40
    assert toy.values(run_dir, "eval/loss")[-1] < 0.6 * math.log(256) < losses[0]
    assert f"{losses[0]:.3f} -> {losses[-1]:.3f}" in output.partition("Summary")[2]
    assert "Finished at step 40" in (run_dir / "report.html").read_text()


@pytest.mark.slow
def test_the_demo_catches_what_it_injects_and_is_ruined_without_guards(run_dir):
    output = stepwatch("demo", "--run-dir", run_dir, "--steps", 160).stdout
    found = [(each["step"], each["kind"], each["action"]) for each in sw.read_incidents(run_dir)]
    assert output.count("Injected on purpose") == 3
    assert {(48, "spike", "skip"), (99, "rollback", "rollback"), (136, "nonfinite", "skip")} <= {
        *found
    }
    assert toy.values(run_dir, "eval/loss")[-1] < 2.3
    why = {each["step"]: each["evidence"] for each in sw.read_incidents(run_dir)}
    assert [why[step]["cause"] for step in (48, 99, 136)] == ["data", "learning_rate", "data"]
    assert len(why[48]["suspect_samples"]) == 16
    assert f"with samples {why[48]['suspect_samples'][0]}, " in output
    jump = why[99]["lr_jump"]
    assert (jump["step"], jump["after"] / jump["before"]) == (88, pytest.approx(300, rel=0.05))

    output = stepwatch("demo", "--run-dir", run_dir, "--steps", 10, "--no-guards").stdout
    assert math.isnan(toy.values(run_dir, "eval/loss")[-1])
    assert "ruined" in output


@pytest.mark.slow
def test_two_steps_are_too_few_to_stage_a_fault(run_dir):
    stepwatch("demo", "--run-dir", run_dir, "--steps", 2, "--no-guards")
    assert all(map(math.isfinite, toy.values(run_dir, "train/loss")))


@pytest.mark.slow
def test_the_demo_takes_any_text_that_is_long_enough():
    Path("text").write_bytes(bytes(range(256)) + b"\xff" * 4)
    stepwatch("demo", "--text", "text", "--steps", 1)
    assert len(sw.read_metrics("runs/demo")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--text", "absent"], "absent: cannot read the text"),
        (["demo", "--text", "bad.yaml"], "the demo needs at least 260"),
        (["demo", "--steps", "0"], "--steps"),
        (["check", "absent"], "absent: cannot read the configuration"),
        (["check", "bad.yaml"], "bad.yaml:2: callbacks.lr_monitr: unknown callback"),
    ],
)
def test_a_fault_exits_non_zero_without_a_traceback(arguments, message):
    Path("bad.yaml").write_text("callbacks:\n  lr_monitr:\n")
    done = stepwatch(*arguments, check=False)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_check_finds_a_users_module_beside_the_file():
    Path("project").mkdir()
    Path("project/mine.py").write_text("import stepwatch as sw\nclass Mine(sw.Callback): pass\n")
    Path("project/good.yaml").write_text("callbacks:\n  - mine:Mine\n")
    assert "HealthCheck, Mine" in stepwatch("check", "project/good.yaml").stdout


def test_list_shows_every_class_with_its_documented_arguments():
    output = stepwatch("list").stdout
    for name, cls in {**CALLBACKS.built_in, **SINKS.built_in}.items():
        assert f"{name}  ({cls.__name__}" in output
        for argument, field in fields_of(cls).items():
            assert f"{argument}: " in output
            assert field.description.splitlines()[0] in output


@pytest.mark.slow
def test_schema_prints_a_valid_json_schema():
    schema = json.loads(stepwatch("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(
        {"callbacks": {"grad_monitor": {"every": "1ep"}, "lr_monitor": None}}, schema
    )


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--help", "list", "schema"])
def test_commands_that_do_not_train_do_not_import_torch(command):
    imports = python("-X", "importtime", "-m", "stepwatch", command).stderr
    assert " typer\n" in imports
    assert " torch\n" not in imports
