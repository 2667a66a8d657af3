import json
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app
from stepwatch.replay.columns import Columns
from stepwatch.replay.curves import read_curve
from tests.support import toy
from tests.support.faults import BadLoss, SteadyJob
from tests.support.hosts import huggingface, lightning, loop

POINTS = [(999, 2.5, 0.125), (1000, 1250.25, None), (1001, -0.5, math.inf)]


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)])


def alarms(*arguments):
    return json.loads(replay(*arguments, "--json").stdout)["alarms"]


def written(content, name="curve.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def test_each_episode_is_one_alarm():
    rows = [[step, 3 + 0.01 * (step % 7), 1 + 0.02 * (step % 5)] for step in range(1, 601)]
    rows[99][2] = rows[101][2] = 30
    rows[199][1] = rows[200][2] = math.nan
    for row in rows[399:]:
        row[1] += 2
    path = written("step,loss,grad_norm\n" + "".join("{},{},{}\n".format(*row) for row in rows))

    assert alarms(path) == [
        {"step": 100, "kind": "spike"},
        {"step": 200, "kind": "nonfinite"},
        {"step": 410, "kind": "divergence"},
    ]
    assert "the gradient norm was 30, where 1.04 is usual" in replay(path).stdout


@pytest.mark.parametrize(
    "content",
    [
        "step,loss,grad_norm\n999,2.5,0.125\n1000,1250.25,\n1001,-0.5,inf",
        "\ufeffStep;Loss;Grad Norm\r\n999;2,5;0,125\r\n1.000;1.250,25;\r\n1.001;-0,5;Inf\r\n;;\r\n",
        'step,loss,grad_norm\n999,"2,5","0,125"\n1 000,"1250,25",N/A\n1001,"\u22120,5",inf\n',
        'sep=,\nRun 7, loss by step\n\n,Global Step,Train Loss,gnorm\n,999,2.50,1.25E-01\n,"1,000",'
        '"1,250.25",-\n,"1,001",(0.5),Infinity\n,Total,1252.25,\n',
        "loss\tgrad_norm\tstep\r-0.5\tinf\t1001.0\r1250.25\t\t1000.0\r2.5\t0.125\t999.0\r".encode(
            "utf-16"
        ),
        "step,loss,grad_norm,é\n999,9,9,\n1000,9,,\nstep,loss,grad_norm,é\n999,tensor(2.5),0.125,\n"
        "1000,1250.25,,\n1001,-0.5,inf,\n1002,1".encode("cp1252"),
        "epoch,grad_2.0_norm/w,grad_2.0_norm_total,step,train_loss_epoch,train_loss_step,val_loss\n"
        "0,7,0.125,999,,,\n0,,,999,,2.5,\n0,,,1000,,1250.25,\n0,,,1000,8,,9\n1,7,inf,1001,,-0.5,\n",
    ],
    ids=["plain", "German", "French", "titled", "UTF-16", "resumed and torn", "Lightning"],
)
def test_a_table_is_read_however_it_was_saved(content):
    assert [each[:3] for each in read_curve(written(content), Columns()).points] == POINTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("step,loss\n", "no step has a value for 'loss'"),
        ("step,val_loss\n1,2\n", "no loss column among: step, val_loss. Name it with --loss"),
        ("1,2.5\n2,2.4\n", "no step column"),
        ("step,g_loss,d_loss\n1,2,3\n", "'g_loss', 'd_loss' could each be the loss"),
        ("step,loss\n1,2.5\n2,oops\n3,1\n", "line 3: 'loss' is 'oops', which is not a number"),
        ("step;loss\n1;2.5\n2;2,4\n", "line 3: 'loss' is '2,4'"),
        ("step,loss\n1,2,5\n", "line 2 has 3 cells, and the header 2"),
        ("step,loss\n0.5,2.5\n1,2\n", "line 2: the step '0.5' is not a whole number"),
        ('{"log_history": [', "not valid JSON"),
        ('{"epoch": 3}', "has no 'log_history'"),
        ('{"log_history": [{"step": 1, "loss": "low"}]}', "entry 1: 'loss' is 'low', which is not"),
        ('{"log_history": [{"step": 1, "eval_loss": 1}]}', "no loss column among: step, eval_loss"),
        (b"PK\x03\x04", "Export the table as CSV"),
        (b"\x80\x02\x00", "this is not text"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(content, message):
    result = replay(written(content), "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("curve.csv: ")
    assert message in result.stderr


def test_paths_that_hold_no_curve_get_their_cause(run_dir):
    assert "No such file" in replay("absent.csv").stderr
    assert "holds no run" in replay(".").stderr
    toy.train(run_dir, 1)
    assert "did you mean 'train/loss'" in replay(run_dir, "--loss", "train/los").stderr
    (run_dir / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade stepwatch" in replay(run_dir).stderr


def test_columns_can_be_named():
    path = written("n,g_loss,d_loss\n1,2,nan\n")
    assert alarms(path, "--step", "n", "--loss", "g_loss") == []
    assert alarms(path, "--step", "n", "--loss", "d_loss") == [{"step": 1, "kind": "nonfinite"}]


def test_a_scalers_overflows_in_a_run_folder_are_no_alarm(run_dir):
    loop.run(SteadyJob(precision="fp16"), run_dir, callbacks=[BadLoss([3], 1e3)])
    assert toy.values(run_dir, "grad/overflow")[2] == 1
    assert alarms(run_dir) == []


def test_a_runs_own_csv_gives_the_curve_of_its_folder(run_dir):
    job = SteadyJob(precision="fp16")
    loop.run(job, run_dir, callbacks=[BadLoss([3], 1e3), sw.LRMonitor()], sinks=[sw.CSV()])
    points = read_curve(run_dir / "metrics.csv", Columns()).points
    assert points == read_curve(run_dir, Columns()).points
    assert points[2].grad_norm is None and points[2].rate > 0


def test_a_real_trainer_state_is_read(run_dir):
    job = SteadyJob(steps=50, evaluate_every=20)
    faults = [BadLoss([3]), BadLoss([45], 50)]
    checkpoint = huggingface.run(job, run_dir, callbacks=faults, saves=True).checkpoint()
    expected = [{"step": 3, "kind": "nonfinite"}, {"step": 45, "kind": "spike"}]
    assert alarms(Path(checkpoint, "trainer_state.json")) == alarms(checkpoint) == expected


def test_a_real_lightning_log_is_read(tmp_path):
    class Logged(lightning.Model):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index) * (50 if self.global_step == 44 else 1)
            self.log("train_loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", self(**batch)["loss"])

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(pl.utilities.grad_norm(self, 2))

    job, logger = SteadyJob(steps=50, evaluate_every=20), pl.loggers.CSVLogger(tmp_path)
    lightning.trainer_for(job, tmp_path, logger=logger).fit(lightning.model_for(job, Logged))
    assert alarms(logger.log_dir) == [{"step": 44, "kind": "spike"}]
    assert "train_loss_step and grad_2.0_norm_total at 50 steps" in replay(logger.log_dir).stdout
