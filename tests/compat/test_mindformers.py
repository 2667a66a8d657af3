import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwatch as sw
from stepwatch.compat.mindformers import TrainingStateMonitor
from tests.compat.helpers import assert_rebuilds, defaults_of
from tests.support import toy
from tests.support.hosts.mindspore import SHAPES, dataset, expected_rows, model_for, weights

pytestmark = pytest.mark.mindspore

LINE = r"^Epoch:\[( *\d+)/( *\d+)\], step:\[( *\d+)/( *\d+)\] (\S+): (\S+)$"


def train(run_dir, **options):
    sw.attach(model := model_for(), run_dir=run_dir, **options)
    model.train(2, dataset())
    return model


def test_arguments_and_defaults_are_the_old_ones():
    old = {"origin_epochs": ..., "config": None, "per_print_times": 1, "dataset_size": None}
    old |= {"initial_epoch": 0, "initial_step": 0, "global_batch_size": 0}
    assert defaults_of(TrainingStateMonitor)[:7] == list(old.items())
    assert_rebuilds(TrainingStateMonitor(3, {"local_loss_format": "log"}, step_interval=5))


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"local_loss_format": 5}, TypeError),
        ({"target": [5]}, TypeError),
        ("log", TypeError),
        ({"local_loss_format": "wandb"}, ValueError),
        ({"throughput_baseline": -1}, ValueError),
    ],
)
def test_faults_are_of_the_old_kinds(config, error):
    with pytest.raises(error) as raised:
        TrainingStateMonitor(1, config)
    assert isinstance(raised.value, TypeError) == (error is TypeError)


def test_the_log_lines_and_tensorboard(mode, run_dir, capsys, fake_time):
    class Slow(sw.Callback):
        def on_batch_start(self, run, batch):
            fake_time.sleep(2)

    kinds = ["local_norm", "device_local_norm", "local_loss", "optimizer_state", "weight_state"]
    config = {f"{kind}_format": ["log", "tensorboard"] for kind in kinds}
    config |= {"target": ["*"], "throughput_baseline": 5}
    monitor = TrainingStateMonitor(7, config, 3, 4, initial_epoch=2, initial_step=10)
    train(run_dir, callbacks=[monitor, Slow()], sinks=[sw.TensorBoard("board")])

    lines = re.findall(LINE, capsys.readouterr().out, re.M)
    board = EventAccumulator("board").Reload()
    groups = ("local_", "device_local", "adam_", "weight_norm")
    for step, place in (
        (3, ("  4", "  7", "    1", "    4")),
        (6, ("  4", "  7", "    4", "    4")),
    ):
        expected = {k: v for k, v in expected_rows(step)[-1].items() if k.startswith(groups)}
        expected["throughput_linearity"] = 8 / 2 / 5
        printed = {line[4]: float(line[5]) for line in lines if line[:4] == place}
        assert printed == pytest.approx(expected, rel=6e-3)
        charted = {key: board.Scalars(key)[step // 3 - 1].value for key in expected}
        assert charted == pytest.approx(expected, rel=2e-4)
    assert len(lines) == 2 * len(expected)


def test_print_struct_lists_the_parameters_and_trains_nothing(run_dir, capsys):
    model = train(run_dir, callbacks=[TrainingStateMonitor(2, {"print_struct": True})], sinks=[])
    assert capsys.readouterr().out.split() == list(SHAPES)
    assert weights(model) == weights(model_for())


def test_a_whole_yaml_file_runs(run_dir, capsys):
    train(run_dir, config=Path(__file__).with_name("mindformers.yaml"))
    expected = {n + 1: row["local_norm/up.bias"] for n, row in enumerate(expected_rows(8)) if n % 2}
    assert toy.series(run_dir, "local_norm/up.bias") == pytest.approx(expected, rel=2e-4)
    assert toy.series(run_dir, "local_norm/down.bias") == {}
    assert "Epoch:[  2/  2], step:[    4/    4] local_loss: " in capsys.readouterr().out
