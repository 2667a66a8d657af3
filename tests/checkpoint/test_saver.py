"""Names, intervals and retention."""

import json
import math
import shutil
import threading
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.checkpoint.storage.local import LocalStore
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.hosts.job import Job


def saving(run_dir, steps=6, *, others=(), model=None, sinks=(), resume=True, **arguments):
    """An epoch is 4 steps of 4 samples."""
    callbacks = [
        *others,
        sw.CheckpointSaver(**{"save_interval": 1, "filename": "{batch}", **arguments}),
    ]
    options = {"model": model, "sinks": list(sinks), "resume": resume}
    return toy.train(run_dir, steps, data=toy.batches(4), callbacks=callbacks, **options)


def at_step_5(run):
    return run.step == 5


def at_epoch_ends(run, event):
    return event == "EPOCH_CHECKPOINT"


class Scores(sw.Callback):
    values: list[float]

    def on_step_end(self, run):
        run.log({"score": self.values[run.step - 1]})


class Poison(sw.Callback):
    step: int

    def on_step_end(self, run):
        if run.step == self.step:
            next(run.model.parameters()).data[0] = math.nan


def test_by_default_each_epoch_and_the_end_are_saved(host, run_dir):
    host.run(Job(steps=9, accumulate=2), run_dir, callbacks=[sw.CheckpointSaver()])
    assert toy.checkpoints(run_dir) == ["ep1-ba4", "ep2-ba8", "ep2-ba9"]
    assert (run_dir / "checkpoints" / "latest").readlink() == Path("ep2-ba9")
    assert "ep2-ba9" in sw.latest_checkpoint(run_dir / "checkpoints").parts


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        (4, [4, 8, 9]),
        ("14sp", [4, 7, 9]),
        ("0.5dur", [5, 9]),
        (sw.Fixed(1, 2), [2, 3, 9]),
        (f"{__name__}:at_step_5", [5, 9]),
        (at_epoch_ends, [4, 8, 9]),
    ],
)
def test_intervals(run_dir, interval, steps):
    saving(run_dir, 9, save_interval=interval)
    assert toy.checkpoints(run_dir) == list(map(str, steps))


def test_the_end_of_an_epoch_of_unknown_length_is_saved_at_once(run_dir):
    class Stream:
        def __iter__(self):
            return iter(toy.batches(3))

    toy.train(run_dir, data=Stream(), epochs=2, callbacks=[sw.CheckpointSaver()])
    assert toy.checkpoints(run_dir) == ["ep1-ba3", "ep2-ba6"]


def test_template_variables(run_dir, tmp_path):
    name = "{epoch}-{batch:03d}-{batch_in_epoch}-{sample}-{sample_in_epoch}-r{rank}of{world_size}"
    saver = sw.CheckpointSaver(
        tmp_path / "{run_name}", name, latest_filename="links/new", save_interval=4
    )
    toy.train(run_dir, 6, data=toy.batches(4), callbacks=[saver], run_name="gpt")
    found = {each.name for each in (tmp_path / "gpt").glob("[0-9]*")}
    assert found == {"1-004-0-16-0-r0of1", "1-006-2-24-8-r0of1"}
    assert (tmp_path / "gpt/links/new").resolve() == tmp_path / "gpt/1-006-2-24-8-r0of1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filename": "{bach}"}, "did you mean 'batch'"),
        ({"filename": "{batch"}, "bad template"),
        ({"filename": "a/{batch}"}, "must be one folder's name"),
        ({"save_folder": "{epoch}"}, "unknown variable 'epoch'"),
        ({"save_interval": "1.5ep"}, "not a whole number of epochs"),
        ({"save_interval": "10bq"}, "unknown unit"),
        ({"save_interval": "no_such:function"}, "cannot import 'no_such'"),
        ({"save_interval": sw.GlobalRank(0)}, "cannot depend on the rank"),
        ({"num_checkpoints_to_keep": -2}, "greater than or equal to -1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.CheckpointSaver(**arguments)


def test_retention_spans_restarts_and_spares_what_it_did_not_write(host, run_dir):
    (run_dir / "checkpoints" / "0").mkdir(parents=True)
    (run_dir / "checkpoints" / "0" / "manifest.json").write_text("{}")
    (run_dir / "checkpoints" / "5").mkdir()
    for steps in (3, 6):
        saver = sw.CheckpointSaver(filename="{batch}", save_interval=1, num_checkpoints_to_keep=2)
        host.run(Job(steps=steps), run_dir, callbacks=[saver])
    assert toy.checkpoints(run_dir) == ["0", "5", "5-v1", "6"]


def test_a_constant_name_always_holds_the_newest(run_dir):
    saving(run_dir, 3, filename="only", num_checkpoints_to_keep=1)
    assert saving(run_dir, 3, filename="only").clock.step == 3
    assert toy.checkpoints(run_dir) == ["only"]
    assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0, 3]


@pytest.mark.parametrize(("mode", "kept"), [("min", ["3", "5", "6"]), ("max", ["2", "4", "6"])])
def test_the_best_stay_across_restarts_and_nan_is_never_best(run_dir, mode, kept):
    scores = Scores([math.nan, 0.9, 0.1, 0.8, 0.2, 0.5])
    for steps in (3, 6):
        saving(
            run_dir,
            steps,
            others=[scores],
            num_checkpoints_to_keep=1,
            monitor="score",
            mode=mode,
            keep_best=2,
        )
    assert toy.checkpoints(run_dir) == kept


def test_an_evaluation_among_the_best_is_saved_though_no_save_is_due(host, run_dir):
    saver = sw.CheckpointSaver(
        filename="{batch}",
        save_interval=100,
        num_checkpoints_to_keep=1,
        monitor="eval/loss",
        mode="max",
    )
    host.run(Job(steps=7, evaluate_every=2), run_dir, callbacks=[saver])
    losses = toy.series(run_dir, "eval/loss")
    assert max(losses, key=losses.get) == 2
    assert toy.checkpoints(run_dir) == ["2", "7"]


def test_a_monitor_that_never_appears_is_an_incident_after_the_last_save(run_dir):
    saving(run_dir, 2, monitor="train/los")
    assert "did you mean 'train/loss'" in sw.read_incidents(run_dir)[0]["message"]
    assert toy.checkpoints(run_dir) == ["1", "2"]


@pytest.mark.parametrize("filename", ["{batch}", "only"])
def test_the_last_healthy_checkpoint_stays_and_is_resumed_from(host, run_dir, filename):
    def saver():
        return sw.CheckpointSaver(filename=filename, save_interval=1, num_checkpoints_to_keep=2)

    host.run(Job(steps=6), run_dir, callbacks=[Poison(3), saver()])
    assert len(toy.checkpoints(run_dir)) == 3
    model = host.run(Job(steps=7), run_dir, callbacks=[saver()]).model
    assert toy.manifest(run_dir)["starts"][-1]["step"] == 2
    assert all(each.isfinite().all() for each in model.parameters())
    assert "not all finite" in sw.read_incidents(run_dir)[0]["message"]


def test_keeping_none_deletes_only_what_a_sink_has_confirmed(run_dir, tmp_path):
    class Archive(sw.Sink):
        def write_file(self, name, path):
            if name.endswith("2"):
                raise OSError("the archive is down")
            shutil.copytree(path, tmp_path / "archive" / name)

    saving(run_dir, 3, sinks=[Archive()], num_checkpoints_to_keep=0, artifact_name="/saved/{batch}")
    assert toy.checkpoints(run_dir) == ["2"]
    assert (run_dir / "checkpoints" / "latest").readlink() == Path("2")
    assert sw.latest_checkpoint(tmp_path / "archive" / "saved").name == "3"


def test_a_slow_sink_gets_each_step_although_later_saves_take_its_name(run_dir, tmp_path):
    trained = threading.Event()

    class Archive(sw.Sink):
        def write_file(self, name, path):
            assert trained.wait(60) and path.name == "last"
            shutil.copytree(path, tmp_path / name / path.name)

    class Release(sw.Callback):
        def on_checkpoint(self, run, checkpoint):
            if checkpoint.step == 3:
                trained.set()

    saver = sw.CheckpointSaver(filename="last", artifact_name="saved{batch}", save_interval=1)
    toy.train(run_dir, 3, callbacks=[saver, Release()], sinks=[Archive()])
    for step in (1, 2, 3):
        copy = sw.latest_checkpoint(tmp_path / f"saved{step}")  # It verifies the checksums.
        assert json.loads((copy / "manifest.json").read_text())["step"] == step
    left = {path.name for path in (run_dir / "checkpoints").iterdir() if path.is_dir()}
    assert left == {"last", "latest"}


def test_a_checkpoint_never_holds_a_file_that_is_still_being_written(run_dir):
    """A sink that had listed it would fail, or store it under its hidden name."""
    saving(run_dir, 1)
    folder, seen = run_dir / "checkpoints" / "1", []
    before = set(folder.iterdir())

    def write(path):
        path.write_text("whole")
        seen.append(set(folder.iterdir()))

    LocalStore(folder.parent).put_file("1/added", write)
    assert seen == [before] and (folder / "added").read_text() == "whole"


def test_keeping_none_without_such_a_sink_deletes_nothing(run_dir, said):
    saving(run_dir, 2, num_checkpoints_to_keep=0)
    assert (toy.checkpoints(run_dir), len(said("deletes nothing"))) == (["1", "2"], 1)


def test_weights_only_is_never_resumed_from(host, run_dir):
    for _ in range(2):
        host.run(Job(steps=2), run_dir, callbacks=[sw.CheckpointSaver(weights_only=True)])
        assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0]
    assert toy.checkpoints(run_dir) == toy.checkpoints(run_dir / "earlier" / "001") == ["ep0-ba2"]


def test_starting_afresh_moves_the_run_folders_checkpoints_aside(run_dir):
    saving(run_dir, 3)
    saving(run_dir, 2, resume=False)
    assert toy.checkpoints(run_dir) == ["1", "2"]
    assert sw.latest_checkpoint(run_dir / "earlier" / "001").name == "3"
    assert len(sw.read_metrics(run_dir / "earlier" / "001")) == 3


def test_checkpoints_in_the_runs_future_need_overwrite(run_dir, tmp_path):
    folder = tmp_path / "elsewhere"
    saving(run_dir, 3, save_folder=folder)
    with pytest.raises(FileExistsError, match=r"from after step 0.*overwrite=True"):
        saving(run_dir, 2, save_folder=folder, resume=False)
    assert not (run_dir / "earlier").exists()

    saving(run_dir, 2, save_folder=folder, resume=False, overwrite=True, num_checkpoints_to_keep=1)
    assert sorted(each.name for each in folder.glob("[0-9]*")) == ["2", "3"]
    assert sw.latest_checkpoint(folder).name == "2"


def test_a_requested_save_needs_no_saver_in_the_plain_loop(run_dir):
    toy.train(run_dir, 3, callbacks=[Ask("save", 2)])
    toy.train(run_dir, 3)
    assert toy.checkpoints(run_dir) == ["ep0-ba2"]
    assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0, 2]


def test_two_savers_keep_their_own_folders(run_dir, tmp_path):
    weights = sw.CheckpointSaver(
        tmp_path / "weights", "{batch}", weights_only=True, save_interval=2
    )
    model = toy.Regressor()
    optimizer = torch.optim.Adam(model.parameters())
    full = sw.CheckpointSaver(filename="{batch}", save_interval=3)
    toy.train(run_dir, 4, model=model, optimizer=optimizer, callbacks=[weights, full])
    assert toy.checkpoints(run_dir) == ["3", "4"]
    assert sorted(each.name for each in (tmp_path / "weights").glob("[0-9]")) == ["2", "4"]
    with pytest.raises(sw.ConfigError, match="a save_folder of its own"):
        toy.train(run_dir, callbacks=[sw.CheckpointSaver(), sw.CheckpointSaver()])
