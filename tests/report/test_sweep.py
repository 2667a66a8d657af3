"""The table of several runs."""

import statistics

import pytest
import torch

from stepwatch.report.summary import summary_of
from stepwatch.report.sweep import sweep_of
from stepwatch.verdict.glance import Glance
from tests.report.runs import made_up
from tests.support import toy
from tests.support.faults import BadLoss


def table(folders):
    return sweep_of([summary_of(each.name, Glance(each)) for each in folders])


def settings(sweep):
    return {e.title: [cell.text for cell in e.cells] for e in sweep.columns if e.is_setting}


def test_the_settings_that_differ_and_the_smoothed_loss(tmp_path, monkeypatch):
    for name, rate, width in [("a", "1e-3", 8), ("b", "0.05", 16)]:
        flags = ["--lr", rate, f"--width={width}", "--out", f"runs/{name}", "--same", "1"]
        monkeypatch.setattr("sys.argv", ["train.py", *flags, *["--amp"] * (name == "b")])
        model = toy.Regressor()
        optimizer = torch.optim.SGD(model.parameters(), lr=float(rate))
        toy.train(tmp_path / name, 50, model=model, optimizer=optimizer, callbacks=[BadLoss([48])])
    sweep = table([tmp_path / "a", tmp_path / "b"])
    assert settings(sweep) == {"lr": ["0.001", "0.05"], "--width": ["8", "16"], "--amp": ["", "on"]}
    losses = [toy.series(tmp_path / name, "train/loss") for name in "ab"]
    medians = [statistics.median(each[step] for step in (45, 46, 47, 49, 50)) for each in losses]
    assert [cell.value for cell in sweep.columns[1].cells] == pytest.approx(medians)
    assert sweep.best == 1 and medians[1] < medians[0]


@pytest.mark.parametrize(
    ("second", "start", "best", "why"),
    [
        ({"train/loss": 1.0}, {}, 1, "lowest final loss"),
        ({"train/loss": 1.0, "eval/loss": 9.0}, {}, 0, "lowest evaluation loss"),
        ({"train/loss": 1.0, "step": 2}, {}, 1, "at different steps"),
        ({"train/loss": 1.0}, {"status": "crashed"}, 0, "have not failed"),
        ({"train/loss": 1.0}, {"objective": ["adversarial", ""]}, None, "no measure"),
    ],
)
def test_the_best_run_and_why(tmp_path, second, start, best, why):
    first = made_up(tmp_path / "a", [{"step": 1, "train/loss": 2.0, "eval/loss": 3.0}])
    starts = [{"time": 0, "step": 0, "status": "finished", **start}]
    sweep = table([first, made_up(tmp_path / "b", [{"step": 1, **second}], starts)])
    assert sweep.best == best and why in sweep.why_best
