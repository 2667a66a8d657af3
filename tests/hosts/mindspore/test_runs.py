"""How a run starts, stops, saves and resumes."""

import json
import shutil
import signal
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.backends.mindspore import gradients
from stepwatch.cli import app
from stepwatch.hosts.mindspore import internals
from tests.checkpoint.stop_and_go import Interrupt
from tests.hosts.mindspore.test_monitors import assert_rows
from tests.support import toy
from tests.support.callbacks import Due, Trace
from tests.support.hosts.mindspore import Net, dataset, expected_rows, model_for, samples, weights
from tests.support.processes import free_port, python

pytestmark = pytest.mark.mindspore


def train(run_dir, *callbacks, epochs=2, **arguments):
    ms.dataset.config.set_seed(3)
    model = model_for()
    sw.attach(model, run_dir=run_dir, callbacks=callbacks)
    model.fit(epochs, dataset(shuffle=True), dataset(), **arguments)
    return model


def starts(run_dir):
    return [(each["step"], each["end_step"]) for each in toy.manifest(run_dir)["starts"]]


def test_the_private_names_exist():
    model = model_for()
    names = [
        internals.TRAIN,
        internals.LOOP,
        internals.PREPARE,
        internals.EVALUATE_IF_DUE,
        internals.SINK_LOOP,
    ]
    assert all(hasattr(model, name) for name in names)
    assert hasattr(model.train_network, gradients._GRAPH_KEY)
    (data := dataset()).set_init_step(3)
    assert getattr(data, internals.FIRST_STEP) == 3


def test_events_come_in_the_order_of_every_trainer(run_dir):
    class Passive(Trace):
        on_loss, on_gradients = sw.Callback.on_loss, sw.Callback.on_gradients
        on_after_update = sw.Callback.on_after_update

    train(run_dir, trace := Passive(), due := Due("1ep"))
    step = ["step_start", "batch_start", "batch_end", "before_update", "step_end"]
    validation = ["stage_start", *["batch_start", "batch_end"] * 4, "stage_end"]
    epoch = ["epoch_start", *step * 4, *validation, "epoch_end"]
    assert trace.names() == ["start", "stage_start", *epoch * 2, "stage_end", "close"]
    assert due.steps == [4, 8]


def test_the_adapter_in_the_list_and_a_lone_evaluation(run_dir):
    model, adapter = model_for(), sw.MindSporeCallback(run_dir=run_dir)
    model.train(1, dataset(), [ms.train.LossMonitor(), adapter])
    model.eval(dataset(), adapter)
    inputs, targets = samples()
    loss = np.square(model.predict(ms.Tensor(inputs)).asnumpy() - targets).mean()
    assert toy.series(run_dir, "eval/loss") == pytest.approx({4: loss}, rel=1e-5)
    assert toy.values(run_dir, "grad/norm")[0] == pytest.approx(expected_rows(1)[0]["grad/norm"])


def test_an_evaluation_by_another_callback_is_a_stage(run_dir):
    class Evaluate(ms.train.Callback):
        def on_train_epoch_end(self, run_context):
            model.eval(dataset())

    model = model_for()
    sw.attach(model, run_dir=run_dir)
    model.train(2, dataset(), callbacks=Evaluate())
    assert list(toy.series(run_dir, "eval/loss")) == [4, 8]


def test_detach_leaves_no_trace_and_attaching_twice_is_refused(run_dir):
    model = model_for()
    before = set(vars(model)), model.train_network.grad_reducer
    handle = sw.attach(model, run_dir=run_dir)
    with pytest.raises(sw.ConfigError, match="already among"):
        sw.attach(model)
    with pytest.raises(sw.ConfigError, match="already among"):
        model.train(1, dataset(), sw.MindSporeCallback())
    model.train(1, dataset())
    handle.detach()
    model.train(1, dataset())
    assert (set(vars(model)), model.train_network.grad_reducer) == before
    assert len(sw.read_metrics(run_dir)) == 4


def test_the_users_own_checkpoints_hold_nothing_of_ours(mode, run_dir):
    saver = ms.train.ModelCheckpoint("own", "own", ms.train.CheckpointConfig(4))
    model = model_for()
    sw.attach(model, run_dir=run_dir)
    model.train(1, dataset(), saver)
    assert ms.load_checkpoint("own/own-1_4.ckpt").keys() == weights(model_for()).keys()


def test_what_it_cannot_do_is_refused_by_name(run_dir):
    with pytest.raises(sw.UnsupportedError, match=r"SpikeGuard needs updates.*skip nor clip"):
        sw.attach(model_for(), callbacks=[sw.SpikeGuard()])
    model = model_for()
    sw.attach(model, run_dir=run_dir)
    for call in (
        lambda: model.train(1, dataset(), dataset_sink_mode=True),
        lambda: model.fit(1, dataset(), dataset(), valid_dataset_sink_mode=True),
    ):
        with pytest.raises(sw.UnsupportedError, match="dataset sink mode"):
            call()
    assert weights(model) == weights(model_for()) and not run_dir.exists()


def test_the_adapter_watches_a_run_whose_sink_mode_the_cpu_ignores(run_dir):
    model_for().train(1, dataset(), sw.MindSporeCallback(run_dir=run_dir), dataset_sink_mode=True)
    rows = sw.read_metrics(run_dir)
    assert [row["step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4]


def test_a_guard_that_only_warns_names_the_nan(run_dir):
    network = Net()
    network.down.bias.set_data(ms.ops.full((3,), float("nan"), dtype=ms.float32))
    model = model_for(network)
    sw.attach(model, run_dir=run_dir, callbacks=[sw.NonFiniteGuard("warn", keep_batch=True)])
    model.train(1, dataset())
    evidence = sw.read_incidents(run_dir)[0]["evidence"]
    assert "down.bias" in evidence["parameters"]
    assert (np.load(evidence["batches"][0])["column_0"] == samples()[0][:8]).all()


class StopAt(sw.Callback):
    step: int

    def on_batch_start(self, run, batch):
        if run.step == self.step:
            run.request_stop()


@pytest.mark.parametrize(
    ("stopper", "last"),
    [
        (lambda: sw.ThresholdStopper("train/samples", 16, "max"), 4),
        (lambda: sw.EarlyStopper("eval/loss", patience=1, min_delta=9), 8),
        (lambda: StopAt(2), 2),
    ],
)
def test_stoppers_end_the_run(run_dir, stopper, last):
    model = model_for()
    sw.attach(model, run_dir=run_dir, callbacks=[stopper()])
    model.fit(5, dataset(), dataset())
    assert starts(run_dir) == [(0, last)]
    assert toy.manifest(run_dir)["starts"][0]["status"] == "stopped"


@pytest.mark.parametrize("at", ["2", "4", "4v", "5", "8"])
def test_a_preempted_run_resumes_to_the_same_bits(run_dir, at):
    with pytest.raises(SystemExit, match="143"):
        train(run_dir, Interrupt(at), sw.Preemption(), Due(3))
    resumed, step = train(run_dir, sw.Preemption(), due := Due(3)), int(at[0])
    assert weights(resumed) == weights(train(unbroken := run_dir.with_name("unbroken")))
    assert (starts(run_dir), due.steps) == ([(0, step), (step, 8)], [3, 6])
    for key in ("train/loss", "lr/group0", "train/samples"):
        assert toy.series(run_dir, key) == toy.series(unbroken, key)


def test_ctrl_c_saves_though_mindspore_turns_it_into_sigterm(run_dir):
    class CtrlC(sw.Callback):
        def on_batch_end(self, run):
            if run.step == 6:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit, match="143"):
        train(run_dir, CtrlC(), sw.Preemption())
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["step"], incident["evidence"]["cause"]) == (6, "SIGTERM")
    assert toy.checkpoints(run_dir) == ["ep1-ba6"]


def test_the_checkpoint_is_mindspores_own_and_damage_falls_back(mode, run_dir):
    trained = train(run_dir, sw.CheckpointSaver(save_interval=3))
    assert toy.checkpoints(run_dir) == ["ep0-ba3", "ep1-ba6", "ep2-ba8"]
    bare = model_for()
    saved = ms.load_checkpoint(str(sw.latest_checkpoint(run_dir)))
    assert ms.load_param_into_net(bare.train_network, saved) == ([], [])
    assert weights(bare) == weights(trained)

    sw.latest_checkpoint(run_dir).unlink()
    assert weights(train(run_dir, sw.CheckpointSaver())) == weights(trained)
    assert starts(run_dir) == [(0, 8), (6, 8)]
    exported = CliRunner().invoke(app, ["export", str(run_dir), "out"])
    assert (exported.exit_code, "mindspore.load_checkpoint" in exported.output) == (1, True)


def test_a_loop_of_one_epoch_calls_is_one_run_and_resumes(run_dir):
    def script(*callbacks):
        model = model_for()
        sw.attach(model, run_dir=run_dir, callbacks=[*callbacks, sw.Preemption()])
        for _ in range(3):
            model.train(1, dataset())

    with pytest.raises(SystemExit):
        script(Interrupt("6"))
    script()
    expected = [row["train/loss"] for row in expected_rows(12)]
    assert toy.values(run_dir, "train/loss") == pytest.approx(expected, rel=1e-4)


def test_parameters_that_a_step_writes_in_place_continue_after_a_resume(mode, run_dir):
    def script(run_dir, epochs):
        network = nn.SequentialCell(Net(), nn.BatchNorm1d(3))
        model = model_for(network, nn.SGD(network.trainable_params(), 0.1))
        sw.attach(model, run_dir=run_dir, callbacks=[sw.CheckpointSaver()])
        model.train(epochs, dataset(), ms.train.LearningRateScheduler(lambda rate, _: 0.9 * rate))
        return weights(model)

    script(run_dir, 1)
    assert script(run_dir, 2) == script(run_dir.with_name("unbroken"), 2)


def test_a_stopper_counts_the_evaluations_between_calls(run_dir):
    model = model_for()
    stopper = sw.EarlyStopper("eval/loss", patience=2, min_delta=9)
    sw.attach(model, run_dir=run_dir, callbacks=[stopper, sw.CheckpointSaver(monitor="eval/loss")])
    for _ in range(5):
        model.train(1, dataset())
        model.eval(dataset())
    assert list(toy.series(run_dir, "train/loss")) == list(range(1, 13))


@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_stop_holds_for_later_calls_and_a_preemption_skips_the_evaluation(run_dir, is_preempted):
    callbacks = [Interrupt("2"), sw.Preemption(exit_code=None)] if is_preempted else [StopAt(2)]
    sw.attach(model := model_for(), run_dir=run_dir, callbacks=callbacks)
    for _ in range(2):
        model.fit(1, dataset(), dataset())
    assert starts(run_dir) == [(0, 2)]
    assert len(toy.values(run_dir, "eval/loss")) == (not is_preempted)


def test_columns_have_their_names_so_padding_is_left_out(run_dir):
    class Embedding(nn.Embedding):
        def construct(self, ids, mask):
            return super().construct(ids).sum()

    network = Embedding(5, 2)
    columns = {"input_ids": np.ones((4, 3), "int32"), "attention_mask": np.eye(4, 3, dtype="int32")}
    model = ms.train.Model(network, optimizer=nn.SGD(network.trainable_params()))
    sw.attach(model, run_dir=run_dir)
    model.train(1, ms.dataset.NumpySlicesDataset(columns, shuffle=False).batch(2))
    assert toy.values(run_dir, "train/tokens") == [2, 3]


def test_initial_epoch_puts_the_steps_where_they_belong(run_dir, said):
    train(run_dir, initial_epoch=1)
    assert list(toy.series(run_dir, "train/loss")) == [5, 6, 7, 8]
    assert said("starts at step 4 with no stepwatch state")


def test_a_requested_save_without_a_saver(run_dir):
    class Save(sw.Callback):
        def on_step_end(self, run):
            if run.step == 8:
                run.request_save()

    model = train(run_dir, Save())
    saved = ms.load_checkpoint(str(run_dir / "checkpoints" / "ep2-ba8.ckpt"))
    assert {name: each.asnumpy().tobytes() for name, each in saved.items()} == weights(model)


def test_another_models_checkpoint_is_refused(run_dir):
    train(run_dir, sw.CheckpointSaver(), epochs=1)
    network = Net()
    network.down = nn.Dense(16, 3, has_bias=False)
    model = model_for(network)
    sw.attach(model, run_dir=run_dir, callbacks=[sw.CheckpointSaver()])
    with pytest.raises(sw.CheckpointError, match=r"another model.*down\.bias"):
        model.train(1, dataset())


def test_an_exception_closes_the_run_and_comes_out_unchanged(run_dir):
    class Fail(ms.train.Callback):
        def on_train_step_end(self, run_context):
            if run_context.original_args().cur_step_num == 3:
                raise OSError("the disk is gone")

    model = model_for()
    sw.attach(model, run_dir=run_dir)
    with pytest.raises(OSError, match="the disk is gone"):
        model.train(1, dataset(), Fail())
    assert list(toy.series(run_dir, "train/loss")) == [1, 2]
    assert [(each["kind"], each["step"]) for each in sw.read_incidents(run_dir)] == [("crash", 3)]


def test_sinks_and_the_report(run_dir):
    model = model_for()
    sw.attach(model, run_dir=run_dir, sinks=[sw.TensorBoard("board"), sw.CSV("metrics.csv")])
    model.fit(2, dataset(), dataset())
    board = [each.value for each in EventAccumulator("board").Reload().Scalars("grad/norm")]
    assert board == pytest.approx(toy.values(run_dir, "grad/norm"))
    assert CliRunner().invoke(app, ["report", str(run_dir)]).exit_code == 0
    assert "MindSpore" in (run_dir / "report.html").read_text()


def test_the_watchdog_ends_a_hang_in_a_process_that_never_imports_torch(run_dir):
    script = f"""
import sys, time, stepwatch as sw
from tests.support.hosts.mindspore import dataset, model_for
class Hang(sw.Callback):
    def on_batch_start(self, run, batch):
        if run.step == 6:
            print("torch" in sys.modules, flush=True)
            time.sleep(600)
callbacks = [Hang(), sw.HangWatchdog(timeout=2), sw.CheckpointSaver()]
sw.attach(model := model_for(), run_dir={str(run_dir)!r}, callbacks=callbacks, sinks=[])
model.train(2, dataset())
"""
    done = python("-c", script, check=False)
    assert (done.returncode != 0, done.stdout.strip()) == (True, "False")
    assert [(each["kind"], each["step"]) for each in sw.read_incidents(run_dir)] == [("hang", 6)]


def test_two_ranks_in_both_modes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    where = ["--master_addr=127.0.0.1", f"--master_port={free_port()}", "--join=True"]
    script = shutil.copy(__file__.replace("test_runs", "two_ranks"), "job.py")
    python(shutil.which("msrun"), "--worker_num=2", "--local_worker_num=2", *where, script)

    results = [json.loads((tmp_path / f"result{rank}.json").read_text()) for rank in (0, 1)]
    assert results[0] == results[1]
    assert results[0]["sums"] == [2.0**47 + 1, 0.1, "inf", 3]
    second = expected_rows(8, rank=1, ranks=2)
    for run_dir in (tmp_path / "pynative", tmp_path / "graph"):
        assert starts(run_dir) == [(0, 3), (3, 8)]
        assert_rows(run_dir, expected_rows(8, ranks=2))
        assert_rows(run_dir, [{k: row[k] for k in row if "local" in k} for row in second], rank=1)
