import json
import math

import pytest
import torch
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app
from tests.diagnosis.test_samples import points
from tests.support import toy


def explain(*arguments):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)])


def test_each_incident_is_told_in_order_and_one_can_be_chosen(run_dir):
    toy.train(run_dir, 55, data=DataLoader(points(x=(70, math.nan), y=(805, 40.0)), 16))
    first, second = explain(run_dir).stdout.split("\n\n")
    assert first.startswith("Step 5: Loss or gradients not finite\n")
    assert "Sample 70 (row 6 of micro-batch 0 on rank 0), NaN or Inf in its inputs" in first
    titles = [line.strip() for line in second.splitlines() if line[2] != " " and line[-1] != "."]
    assert titles[1:] == [
        *("In order", "Cause", "Samples, most suspect first"),
        *("Gradients, most suspect first", "What to change"),
    ]
    assert second.endswith("- Repair or remove sample 805.\n")
    assert explain(run_dir, "--step", 51).stdout == second
    wrong = explain(run_dir, "--step", 9)
    assert (wrong.exit_code, wrong.stderr) == (
        1,
        "no incident concerns step 9; there are some at 5, 51\n",
    )


def test_a_sound_run_and_a_folder_that_is_none(run_dir, tmp_path):
    toy.train(run_dir, 2)
    assert explain(run_dir).stdout == "This run has no incidents.\n"
    assert "is not a run folder" in explain(tmp_path).stderr


@pytest.mark.parametrize("value", [None, 3, "text\x1b[2J", [1, [2], {"index": []}], {"a": "b"}])
def test_evidence_of_any_shape_is_told(run_dir, value):
    keys = "cause advice samples culprits sample_text timeline suspect_samples suspect_parameters"
    odd = dict.fromkeys([*keys.split(), "times_usual_norm", "steps", "code", "traceback"], value)
    run_dir.mkdir()
    lines = (
        {"step": 1, "kind": "spike", "evidence": odd | more} for more in ({}, {"because": "b"})
    )
    (run_dir / "incidents.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    result = explain(run_dir)
    assert (result.exit_code, result.stdout.count("Step 1: Spike")) == (0, 2)
    assert "\x1b" not in result.stdout


class Broken(list):
    def __getitem__(self, index):
        return {"text": 1}["label"] if index == 9 else super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_crash_names_the_users_line_and_the_real_error(run_dir, workers):
    with pytest.raises(KeyError):
        toy.train(run_dir, 4, data=DataLoader(Broken(points(32)), 4, num_workers=workers))
    (crash,) = sw.read_incidents(run_dir)
    line = f"{__file__}:{Broken.__getitem__.__code__.co_firstlineno + 1}"
    worker = ", in DataLoader worker process 0" * workers
    assert f"with KeyError: 'label' at {line}{worker}. " in crash["message"]
    assert f'- {line}: return {{"text": 1}}["label"] if' in explain(run_dir).stdout


def test_an_error_inside_a_library_names_the_line_that_called_it(run_dir):
    with pytest.raises(RuntimeError):
        toy.train(run_dir, 1, data=[(torch.ones(2, 5), torch.ones(2, 1))])
    evidence = sw.read_incidents(run_dir)[0]["evidence"]
    assert evidence["code"] == "return nn.functional.mse_loss(self.net(x).float(), y)"
    assert "torch/nn/modules/linear.py" in evidence["raised_at"]
