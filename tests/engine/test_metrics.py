import numpy as np
import pytest
import torch

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Heard


def test_metrics_arrive_once_in_order_at_fixed_steps(run_dir):
    heard = Heard()
    toy.train(run_dir, 13, callbacks=[heard])
    arrivals = [(step, heard_at) for step, heard_at, _ in heard.rows]
    assert arrivals == list(enumerate([6] * 5 + [11] * 5 + [13] * 3, start=1))
    for (step, _, metrics), row in zip(heard.rows, sw.read_metrics(run_dir), strict=True):
        assert {"step": step, "time": row["time"], **metrics} == row


def test_values_of_any_numeric_kind_are_kept_as_they_were_when_logged(run_dir):
    _, watch = toy.watch(run_dir)
    changing = torch.ones(1, requires_grad=True) * 2
    with watch:
        watch.log(
            {"tensor": changing, "big": torch.tensor(2**40 + 1), "flag": True, "twice": changing}
        )
        watch.log({"numpy": np.float32(0.5), "half": torch.tensor(1.5).bfloat16(), "twice": 3})
        changing += 1
    (row,) = sw.read_metrics(run_dir)
    del row["time"]
    assert row == {
        "step": 0,
        "tensor": 2,
        "big": 2**40 + 1,
        "flag": 1,
        "numpy": 0.5,
        "half": 1.5,
        "twice": 3,
    }


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"a": "0.5"}, "'a' must be one number"),
        ({"a": None}, "'a' must be one number"),
        ({"a": torch.ones(2)}, r"'a' must be one number, got shape \(2,\)"),
        ({"step": 1}, "column of every row"),
        ({3: 1}, "key must be text"),
    ],
)
def test_what_is_no_metric_is_refused(run_dir, metrics, message):
    _, watch = toy.watch(run_dir)
    with watch, pytest.raises(sw.ConfigError, match=message):
        watch.log(metrics)


def test_a_device_that_fails_loses_only_what_was_on_it(run_dir, said):
    _, watch = toy.watch(run_dir)
    with watch:
        watch.log({"unreadable": torch.ones((), device="meta"), "on_host": 1})
    assert sw.read_metrics(run_dir)[0].keys() == {"step", "time", "on_host"}
    assert len(said("still on the device are lost")) == 1
