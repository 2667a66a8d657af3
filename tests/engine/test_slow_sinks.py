"""A sink that is down or slow delays neither a save nor the final status in run.json."""

import contextlib
import threading
import time

import pytest

import stepwatch as sw
from stepwatch.checkpoint.manifest import MANIFEST
from stepwatch.engine import sink_worker
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.callbacks import Ask, Keep
from tests.support.processes import wait_until


class Archive(sw.Sink):
    """Its first upload lasts until `release` is set."""

    def __post_init__(self):
        self.begun, self.release = threading.Event(), threading.Event()
        self.names = []

    def write_file(self, name, path):
        self.begun.set()
        assert self.release.wait(60)
        assert (path / MANIFEST if path.is_dir() else path).exists()
        self.names.append(name.rpartition("/")[2])


@pytest.fixture
def archive():
    sink = Archive()
    yield sink
    sink.release.set()
    for thread in threading.enumerate():
        if thread.name == "stepwatch-Archive":
            thread.join()


def saver(**options):
    return sw.CheckpointSaver(save_interval=2, artifact_name="{batch}", **options)


def test_remote_saves_go_on_while_an_upload_hangs(run_dir, tmp_path, archive):
    remote = saver(save_folder=f"memory://{tmp_path.name}")
    callbacks = [remote, At(7, lambda _: archive.release.set())]
    toy.train(run_dir, 8, callbacks=callbacks, sinks=[archive])
    assert archive.names == ["2", "4", "6", "8"]
    assert not list(run_dir.glob(".transfer*"))


def test_checkpoints_do_not_pile_up_behind_a_slow_upload(run_dir, archive, monkeypatch):
    def end_the_wait(_):
        kept.extend(toy.checkpoints(run_dir))
        monkeypatch.setattr(sink_worker, "UPLOAD_WAIT_S", 60)
        archive.release.set()

    kept = []
    monkeypatch.setattr(sink_worker, "UPLOAD_WAIT_S", 0)
    callbacks = [At(3, lambda _: archive.begun.wait(60)), At(11, end_the_wait)]
    toy.train(
        run_dir, 12, callbacks=[*callbacks, saver(num_checkpoints_to_keep=1)], sinks=[archive]
    )
    assert "ep0-ba2" in kept and not {"ep0-ba4", "ep0-ba6"} & set(kept)
    assert archive.names[0] == "2" and archive.names[-1] == "12" and "4" not in archive.names
    assert toy.manifest(run_dir)["starts"][0]["sinks"][0]["dropped"] == 6 - len(archive.names)


def test_a_run_that_ended_well_waits_for_a_long_upload(run_dir, archive, monkeypatch):
    monkeypatch.setattr(Archive, "close_timeout_s", 0.3)
    monkeypatch.setattr(sink_worker, "ABORT_WAIT_S", 0.05)
    threading.Thread(
        target=lambda: (archive.begun.wait(), time.sleep(1), archive.release.set())
    ).start()
    toy.train(run_dir, 2, callbacks=[saver(num_checkpoints_to_keep=0)], sinks=[archive])
    assert (archive.names, toy.checkpoints(run_dir)) == (["2"], [])


def test_a_preempted_run_does_not(run_dir, archive, monkeypatch, said):
    monkeypatch.setattr(sink_worker, "ABORT_WAIT_S", 0.05)
    callbacks = [saver(num_checkpoints_to_keep=0), sw.Preemption(), Ask("preemption", 2)]
    with pytest.raises(SystemExit):
        toy.train(run_dir, callbacks=callbacks, sinks=[archive])
    assert (archive.names, toy.checkpoints(run_dir)) == ([], ["ep0-ba2"])
    assert said("Archive did not finish")
    assert toy.manifest(run_dir)["starts"][0]["sinks"][0]["failures"] == 1


@pytest.mark.parametrize(
    ("callbacks", "status"),
    [([], "finished"), ([sw.Preemption(), Ask("preemption", 2)], "preempted")],
)
def test_the_end_is_recorded_before_any_sink_is_waited_for(run_dir, callbacks, status):
    class Witness(sw.Sink):
        def write_file(self, name, path):
            for _ in range(1000):
                if "end_time" in toy.manifest(run_dir)["starts"][0]:
                    break
                time.sleep(0.01)
            seen.append(toy.manifest(run_dir)["starts"][0]["status"])

    seen = []
    with contextlib.suppress(SystemExit):
        toy.train(run_dir, 2, callbacks=[*callbacks, saver()], sinks=[Witness()])
    assert seen == [status]


def test_a_sink_that_does_not_answer_is_named_while_training_goes_on(run_dir, said, monkeypatch):
    class Down(sw.Sink):
        def open(self, run):
            begun.set()
            release.wait(60)

        def write(self, row):
            pass

    begun, release = threading.Event(), threading.Event()
    monkeypatch.setattr(sink_worker, "_STUCK_AFTER_S", 0)
    callbacks = [At(1, lambda _: begun.wait(60)), At(20, lambda _: release.set())]
    toy.train(run_dir, 20, callbacks=callbacks, sinks=[Down()])
    assert len(said("Down has not answered")) == 1


def test_the_next_start_delivers_the_artifacts_that_a_killed_one_left(run_dir, archive):
    archive.release.set()

    def start(steps, *callbacks):
        archive.names.clear()
        local = sw.CheckpointSaver(artifact_name=None)
        toy.train(run_dir, steps, callbacks=[local, *callbacks], sinks=[archive])
        return archive.names

    assert start(2, At(1, lambda run: run.artifacts.write("early.txt", ""))) == ["early.txt"]
    time.sleep(0.02)  # A file's time is a tick behind the clock.
    (run_dir / "artifacts" / "stacks.txt").touch()
    assert start(4) == ["stacks.txt"]
    assert start(6) == []


def test_a_sink_that_connects_late_gets_every_record_once(run_dir, monkeypatch):
    class Late(Keep):
        queue_size = 8
        attempts = 0

        def open(self, run):
            self.attempts += 1
            if not is_up.is_set():
                raise ConnectionError

    def come_up(run):
        wait_until(lambda: sink.attempts > 1)
        is_up.set()
        wait_until(lambda: len(sink.rows) >= 50)

    monkeypatch.setattr("stepwatch.engine.sink_worker.RETRY_S", 0.01)
    toy.train(run_dir, 3, callbacks=[sw.CheckpointSaver()])
    is_up, sink = threading.Event(), Late()
    callbacks = [At(5, lambda run: run.report("spike", "early")), At(60, come_up)]
    toy.train(run_dir, 62, data=toy.batches(12), callbacks=callbacks, sinks=[sink])
    losses = [(row.step, row.metrics["train/loss"]) for row in sink.rows]
    assert losses == list(toy.series(run_dir, "train/loss").items())[3:]
    assert [each.message for each in sink.incidents] == ["early"]
    assert toy.manifest(run_dir)["starts"][1]["sinks"][0]["dropped"] == 0
