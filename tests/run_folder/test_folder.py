import errno
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.run_folder import writer
from tests.support import toy
from tests.support.processes import environment, wait_until


def test_non_finite_values_are_strict_json_and_floats_again(run_dir):
    _, watch = toy.watch(run_dir)
    with watch:
        watch.log({"a": math.nan, "b": torch.tensor(math.inf), "c": -math.inf})
    raw = json.loads((run_dir / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (raw["a"], raw["b"], raw["c"]) == ("NaN", "Infinity", "-Infinity")
    (row,) = sw.read_metrics(run_dir)
    assert math.isnan(row["a"])
    assert (row["b"], row["c"]) == (math.inf, -math.inf)


def test_the_later_row_stands_and_a_torn_last_line_is_passed_over(tmp_path, said):
    lines = ['{"step": 1, "a": 1}', '{"step": 3, "a": 1}', '{"step": 2, "a": 1, "old": 1}']
    (tmp_path / "metrics.jsonl").write_text(
        "\n".join([*lines, '{"step": 2, "a": 2}', '{"step": 4, "a'])
    )
    assert sw.read_metrics(tmp_path) == [
        {"step": 1, "a": 1},
        {"step": 2, "a": 2},
        {"step": 3, "a": 1},
    ]
    assert said() == []


def test_damage_in_the_middle_is_named_and_the_rest_is_read(tmp_path, said):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\xff\n{"step": 3}\n')
    assert [row["step"] for row in sw.read_metrics(tmp_path)] == [1, 3]
    assert len(said("line 2")) == 1


def test_a_resumed_run_does_not_glue_its_first_row_to_a_torn_one(run_dir, said):
    state = toy.train(run_dir, 2).state_dict()
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "long": "' + "x" * 200_000)
    toy.train(run_dir, 4, state=state)
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3, 4]
    assert said() == []


def test_a_fresh_start_moves_earlier_records_aside_and_leaves_the_users_files(run_dir):
    toy.train(run_dir, 3)
    (run_dir / "notes.txt").write_text("mine")
    toy.train(run_dir, 2)
    toy.train(run_dir, 4, state=toy.train(run_dir.with_name("elsewhere"), 3).state_dict())
    steps = [list(toy.series(each, "train/loss")) for each in sorted(run_dir.glob("earlier/*"))]
    assert steps == [[1, 2, 3], [1, 2]]
    assert list(toy.series(run_dir, "train/loss")) == [4]
    assert (run_dir / "notes.txt").read_text() == "mine"


def test_a_run_that_was_moved_aside_comes_back_when_it_resumes(run_dir):
    state = toy.train(run_dir, 3).state_dict()
    toy.train(run_dir, 1)
    toy.train(run_dir, 4, state=state)
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3, 4]
    assert [len(sw.read_metrics(each)) for each in run_dir.glob("earlier/*")] == [1]


def test_resume_false_never_continues_the_records(run_dir):
    toy.train(run_dir, 3, state=toy.train(run_dir, 2).state_dict(), resume=False)
    assert list(toy.series(run_dir, "train/loss")) == [3]
    assert len(sw.read_metrics(run_dir / "earlier" / "001")) == 2


def test_the_folder_defaults_to_the_runs_name_and_that_to_the_scripts(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["scripts/pretrain.py"])
    toy.train(None, 1)
    toy.train(None, 1, run_name="gpt")
    assert [toy.manifest(Path("runs", name))["name"] for name in ("pretrain", "gpt")] == [
        "pretrain",
        "gpt",
    ]


def test_the_manifest_describes_the_run(run_dir):
    toy.train(run_dir, 2)
    manifest = toy.manifest(run_dir)
    assert (manifest["format_version"], manifest["devices"]) == (1, ["cpu"])
    assert manifest["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    (start,) = manifest["starts"]
    assert (
        start.items()
        >= {"step": 0, "end_step": 2, "status": "finished", "pid": os.getpid()}.items()
    )


def test_a_newer_format_is_refused_and_left_alone(run_dir):
    state = toy.train(run_dir, 1).state_dict()
    newer = json.dumps({**toy.manifest(run_dir), "format_version": 2})
    (run_dir / "run.json").write_text(newer)
    for use in (sw.read_metrics, sw.read_incidents, lambda folder: toy.train(folder, state=state)):
        with pytest.raises(sw.RunFolderError, match=r"format version 2.*Upgrade"):
            use(run_dir)
    assert (run_dir / "run.json").read_text() == newer


def test_what_is_no_run_folder_is_named(tmp_path):
    with pytest.raises(sw.RunFolderError, match="missing is not a folder"):
        sw.read_metrics(tmp_path / "missing")
    with pytest.raises(sw.RunFolderError, match="not a run folder"):
        sw.read_incidents(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(sw.RunFolderError, match=r"cannot use .*file as the run folder"):
        toy.train(tmp_path / "file")


def test_a_folder_in_use_in_this_process_is_refused(run_dir):
    with toy.watch(run_dir)[1], pytest.raises(sw.RunFolderError, match="still going"):
        toy.train(run_dir)


@pytest.mark.slow
def test_a_live_job_keeps_its_folder_and_a_killed_one_leaves_it_readable(run_dir):
    script = f"""
from tests.support import toy
model, watch = toy.watch({str(run_dir)!r})
for batch in watch.batches(toy.batches(7)):
    watch.backward(model(*batch))
    watch.step()
with watch.saving():
    input("ready\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as job:
        assert job.stdout.readline() == b"ready\n"
        with pytest.raises(sw.RunFolderError, match="still going"):
            toy.train(run_dir)
        job.kill()
    assert len(sw.read_metrics(run_dir)) == 7
    assert toy.train(run_dir, 1).clock.step == 1


class Disk:
    """Takes `room` more bytes, and is then full."""

    def __init__(self, monkeypatch, room):
        self.room, self._write = room, os.write
        monkeypatch.setattr(os, "write", self.write)

    def write(self, descriptor, data):
        if self.room <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = self._write(descriptor, data[: self.room])
        self.room -= written
        return written


def test_rows_wait_out_a_full_disk(run_dir, monkeypatch, said):
    disk = Disk(monkeypatch, room=1000)
    model, watch = toy.watch(run_dir)
    with watch:
        for batch in watch.batches(toy.batches(12)):
            watch.backward(model(*batch))
            watch.step()
            with watch.saving():
                disk.room += 10**6 * (watch.clock.step == 9)
    assert list(toy.series(run_dir, "train/loss")) == list(range(1, 13))
    assert len(said()) == len(said("No space left on device")) == 1


def test_rows_that_the_disk_never_takes_are_rescued(run_dir, monkeypatch, said, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Disk(monkeypatch, room=1000)
    toy.train(run_dir, 12)
    rescue = Path(re.search(r"Append (\S+) to it", said("is incomplete")[0])[1])
    with (run_dir / "metrics.jsonl").open("ab") as file:
        file.write(rescue.read_bytes())
    assert list(toy.series(run_dir, "train/loss")) == list(range(1, 13))


def test_a_backlog_at_its_limit_makes_the_caller_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_UNWRITTEN_BYTES", 100)
    monkeypatch.setattr(writer, "MAX_WAITING_RECORDS", 5)
    disk, written_before_wait = Disk(monkeypatch, room=0), []

    def free_the_disk(seconds):
        written_before_wait.append(step)
        disk.room = 10**6

    monkeypatch.setattr("time.sleep", free_the_disk)
    lines = writer.JsonLinesFile(tmp_path / "metrics.jsonl")
    for step in range(50):
        lines.append({"step": step})
    lines.close()
    assert written_before_wait == [11]
    assert len(sw.read_metrics(tmp_path)) == 50


@pytest.mark.parametrize("at", [8, 30])
def test_a_run_whose_folder_is_deleted_says_so_and_saves_again(run_dir, at):
    class Deletes(sw.Callback):
        def on_step_start(self, run):
            if run.step == at:
                wait_until(lambda: toy.values(run_dir, "train/loss"))
                shutil.rmtree(run_dir)
            if run.step == 13 > at:
                wait_until((run_dir / "metrics.jsonl").exists)

    toy.train(run_dir, 30, callbacks=[Deletes(), sw.CheckpointSaver(save_interval=100)])
    assert [each["kind"] for each in sw.read_incidents(run_dir)] == ["folder"]
    assert toy.manifest(run_dir)["starts"][0]["status"] == "finished"
    assert len(toy.checkpoints(run_dir)) == (2 if at == 8 else 1)
    assert "was deleted" in str(sw.read_status(run_dir))


def test_a_deletion_after_the_last_row_is_found_too(run_dir):
    class Deletes(sw.Callback):
        def on_finish(self, run):
            shutil.rmtree(run_dir)

    toy.train(run_dir, callbacks=[Deletes()])
    assert [each["kind"] for each in sw.read_incidents(run_dir)] == ["folder"]
