import math
import sys
import threading

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import stepwatch as sw
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.processes import wait_until


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def test_tensorboards_own_reader_finds_every_metric_and_incident(run_dir):
    class Reporter(sw.Callback):
        def on_step_end(self, run):
            if run.step == 3:
                run.log({"odd": math.nan, "huge": 1e300})
                run.report("spike", "the loss jumped")

    toy.train(run_dir, 12, callbacks=[sw.GradMonitor(True), Reporter()], sinks=[sw.TensorBoard()])
    read = events(run_dir / "tensorboard")
    keys = {key for row in sw.read_metrics(run_dir) for key in row} - {"step", "time"}
    assert set(read.Tags()["scalars"]) == keys
    for key in keys - {"huge"}:
        scalars = {event.step: event.value for event in read.Scalars(key)}
        assert scalars == pytest.approx(toy.series(run_dir, key), rel=1e-6, nan_ok=True)
    (incident,) = read.Tensors("incidents/spike")
    assert (incident.step, incident.tensor_proto.string_val) == (3, [b"the loss jumped"])


@pytest.mark.slow
def test_steps_repeated_after_a_resume_appear_once(run_dir, tmp_path, monkeypatch):
    # Within one second, the files' names would sort as 10, 8, 9.
    monkeypatch.setattr(event_file_writer._global_uid, "_value", 8)
    sinks = [sw.TensorBoard(log_dir=tmp_path / "logs")]
    state = toy.train(run_dir, 3, sinks=sinks).state_dict()
    toy.train(run_dir, 6, state=state, sinks=sinks)
    toy.train(run_dir, 5, state=state, sinks=sinks)
    assert [event.step for event in events(tmp_path / "logs").Scalars("train/loss")] == [
        1,
        2,
        3,
        4,
        5,
    ]


@pytest.mark.slow
def test_the_reader_of_todays_tensorboard_drops_them_at_the_first_resume_too(run_dir):
    toy.train(run_dir, 5, callbacks=[Ask("save", 2)], sinks=[sw.TensorBoard()])
    toy.train(run_dir, 4, sinks=[sw.TensorBoard()])
    read = plugin_event_accumulator.EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert [event.step for event in read.Tensors("train/loss")] == [1, 2, 3, 4]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(sw.ConfigError, match=r"pip install 'stepwatch\[tensorboard\]'$"):
        sw.TensorBoard()


def test_the_file_sinks_go_on_after_the_run_folder_is_deleted(run_dir):
    opened = threading.Event()

    class Board(sw.TensorBoard):
        def open(self, run):
            super().open(run)
            opened.set()

    def delete(run):
        wait_until(lambda: opened.is_set() and (run_dir / "metrics.csv").exists())
        run_dir.rename(run_dir.with_name("moved"))

    toy.train(run_dir, 12, callbacks=[At(3, delete)], sinks=[Board(), sw.CSV()])
    in_csv = [line.partition(",")[0] for line in (run_dir / "metrics.csv").read_text().splitlines()]
    assert in_csv == ["step", *map(str, range(1, 13))]
    assert [e.step for e in events(run_dir / "tensorboard").Scalars("train/loss")] == [
        *range(1, 13)
    ]
