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
        ({"train/loss": 1.0}, {}, 0, "leaves out 1 run without one"),
        ({"train/loss": 1.0, "eval/loss": 9.0}, {}, 0, "lowest evaluation loss"),
        ({"train/loss": 1.0, "eval/loss": 1.0, "step": 2}, {}, 1, "at different steps"),
        ({"train/loss": 1.0}, {"status": "crashed"}, 0, "have not failed"),
        ({"train/loss": 1.0}, {"objective": ["adversarial", ""]}, None, "no measure"),
    ],
)
def test_the_best_run_and_why(tmp_path, second, start, best, why):
    first = made_up(tmp_path / "a", [{"step": 1, "train/loss": 2.0, "eval/loss": 3.0}])
    starts = [{"time": 0, "step": 0, "status": "finished", **start}]
    sweep = table([first, made_up(tmp_path / "b", [{"step": 1, **second}], starts)])
    assert sweep.best == best and why in sweep.why_best


@pytest.mark.parametrize(
    "manifest",
    [
        {"settings": {"args/metric_for_best_model": "accuracy", "args/greater_is_better": True}},
        {"config": {"callbacks": [{"early_stopper": {"monitor": "eval/accuracy", "mode": "max"}}]}},
    ],
)
def test_the_best_run_goes_by_the_score_that_the_runs_select_by(tmp_path, manifest):
    for name, loss, accuracy in [("a", 0.4, 0.9), ("b", 0.6, 0.98)]:
        others = {f"eval/class{n}": 0.5 for n in range(40)} | {"eval/runtime": 3.0}
        row = {"step": 1, "train/loss": 1.0, "eval/loss": loss, **others, "eval/accuracy": accuracy}
        made_up(tmp_path / name, [row], **manifest)
    sweep = table([tmp_path / "a", tmp_path / "b"])
    assert (sweep.best, sweep.why_best) == (1, "The best run has the highest eval/accuracy.")
    titles = [each.title for each in sweep.columns[2:]]
    assert titles == ["Evaluation loss", "eval/accuracy", *(f"eval/class{n}" for n in range(3))]


def test_another_optimizer_or_more_groups_add_no_columns(tmp_path):
    def in_groups(model):
        first, *others = model.parameters()
        return torch.optim.AdamW([{"params": [first], "lr": 0.02}, {"params": others}], lr=0.01)

    optimizers = {
        "a": lambda model: torch.optim.AdamW(model.parameters(), lr=0.03),
        "b": in_groups,
        "c": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01),
    }
    for name, build in optimizers.items():
        model = toy.Regressor()
        toy.train(tmp_path / name, 2, model=model, optimizer=build(model))
    assert settings(table([tmp_path / name for name in optimizers])) == {
        "optimizer": ["AdamW", "AdamW", "SGD"],
        "lr": ["0.03", "0.02, 0.01", "0.1"],
    }


def test_of_several_sets_the_first_decides_though_it_is_rarely_evaluated(tmp_path):
    for name, fit, held_out in [("a", 0.4, 0.5), ("b", 0.01, 1.4)]:
        rows = [{"step": n, "train/loss": fit, "eval/quick_acc": 0.9} for n in range(1, 200)]
        rows[20] |= {"eval/wiki_loss": held_out, "eval/books_loss": 1.0}
        made_up(tmp_path / name, rows)
    sweep = table([tmp_path / "a", tmp_path / "b"])
    assert (sweep.best, sweep.why_best) == (0, "The best run has the lowest eval/wiki_loss.")


@pytest.mark.parametrize(
    "config", [None, "text", {"callbacks": 3}, {"callbacks": [3, {"early_stopper": None}]}]
)
def test_without_evaluations_the_final_loss_decides_whatever_the_config_holds(tmp_path, config):
    for name, loss in [("a", 2.0), ("b", 1.0)]:
        made_up(tmp_path / name, [{"step": 1, "train/loss": loss}], config=config)
    sweep = table([tmp_path / "a", tmp_path / "b"])
    assert (sweep.best, sweep.why_best) == (1, "The best run has the lowest final loss.")
