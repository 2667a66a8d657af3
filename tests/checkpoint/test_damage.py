"""Damaged checkpoints, failed writes and killed saves."""

import errno
import json
import os
import pickle
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import stepwatch as sw
from stepwatch.backends.torch.state.staging import Staging
from stepwatch.checkpoint import save_job
from stepwatch.checkpoint.manifest import Manifest, measure
from tests.support import toy
from tests.support.hosts import TRAINERS
from tests.support.hosts.job import Job
from tests.support.processes import ROOT, python


def saver(**arguments):
    return sw.CheckpointSaver(**{"filename": "{batch}", "save_interval": 2, **arguments})


def largest(folder):
    return max(folder.iterdir(), key=lambda each: each.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def reseal(folder):
    """As someone who tampers with a checkpoint would."""
    manifest = Manifest.decode((folder / "manifest.json").read_bytes(), "")
    files = {}
    for name in manifest.files:
        with (folder / name).open("rb") as file:
            files[name] = measure(file)
    (folder / "manifest.json").write_bytes(replace(manifest, files=files).encode())


DAMAGE = {
    "is missing": lambda folder: largest(folder).unlink(),
    "bytes instead of": lambda folder: os.truncate(largest(folder), 100),
    "wrong checksum": lambda folder: flip_a_bit(largest(folder)),
    "manifest.json is missing": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": lambda folder: flip_a_bit(folder / "manifest.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_falls_back_and_says_why(host, run_dir, damage):
    job = Job(steps=6, dropout=0.2, shuffle=True)
    unbroken = host.run(job, run_dir, callbacks=[saver()]).model
    DAMAGE[damage](run_dir / "checkpoints" / "6")
    assert "4" in sw.latest_checkpoint(run_dir).parts[-2:]

    assert toy.same_weights(host.run(job, run_dir, callbacks=[saver()]).model, unbroken)
    (incident,) = sw.read_incidents(run_dir)
    assert (incident["kind"], incident["step"]) == ("checkpoint", 4)
    assert damage in incident["message"]
    assert "6" in sw.latest_checkpoint(run_dir).parts[-2:]


@pytest.mark.parametrize("trainer", TRAINERS.params)
def test_a_trainer_can_be_given_the_checkpoint_before_a_damaged_one(trainer, run_dir):
    TRAINERS[trainer].run(Job(steps=4), run_dir, callbacks=[saver()])
    flip_a_bit(largest(run_dir / "checkpoints" / "4"))
    TRAINERS[trainer].run(
        Job(), run_dir, callbacks=[saver()], checkpoint=sw.latest_checkpoint(run_dir)
    )
    assert [start["step"] for start in toy.manifest(run_dir)["starts"]] == [0, 2]


def test_if_none_verifies_the_run_does_not_start_from_scratch(host, run_dir):
    host.run(Job(steps=2), run_dir, callbacks=[saver()])
    flip_a_bit(largest(run_dir / "checkpoints" / "2"))
    assert sw.latest_checkpoint(run_dir) is None
    for _ in range(2):  # The first refusal leaves no lock behind.
        with pytest.raises(
            sw.CheckpointError, match=r"none can be resumed from:\n.*wrong checksum"
        ):
            host.run(Job(), run_dir, callbacks=[saver()])
    assert len(sw.read_metrics(run_dir)) == 2


def test_a_newer_format_is_refused_and_not_passed_over(run_dir):
    toy.train(run_dir, 4, callbacks=[saver()])
    path = run_dir / "checkpoints" / "4" / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 3}))
    with pytest.raises(sw.CheckpointError, match=r"format version 3.*Upgrade"):
        toy.train(run_dir, callbacks=[saver()])


def test_a_checkpoint_of_another_model_names_the_keys(host, run_dir):
    host.run(Job(steps=2), run_dir, callbacks=[saver()])
    other = host.Model()
    other.up, other.extra = torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(1, 1, bias=False)
    other.gain = torch.nn.Parameter(torch.ones(8))
    message = (
        r"checkpoint: up.bias; only in the model: extra.weight; .*gain \(saved \[1\], now \[8\]\)"
    )
    with pytest.raises(sw.CheckpointError, match=message):
        host.run(Job(), run_dir, model=other, callbacks=[saver()])


@pytest.mark.slow
def test_a_second_live_job_on_the_folder_is_refused(tmp_path):
    with toy.watch(tmp_path / "first", callbacks=[saver(save_folder="shared")])[1]:
        script = "from tests.support.toy import *\n"
        script += "train('second', callbacks=[sw.CheckpointSaver('shared')])"
        assert "shared is in use" in python("-c", script, check=False).stderr


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("exploited",)


@pytest.mark.parametrize("file", [".metadata", "objects.pt", "stepwatch-rank0.pt", "__0_0.distcp"])
def test_loading_runs_no_code(run_dir, file):
    toy.train(run_dir, 2, callbacks=[saver()])
    folder = run_dir / "checkpoints" / "2"
    size = (folder / file).stat().st_size
    (folder / file).write_bytes(pickle.dumps(Exploit(), protocol=2).ljust(size))
    reseal(folder)
    with pytest.raises(sw.CheckpointError):
        toy.train(run_dir, callbacks=[saver()])
    assert not Path("exploited").exists()


@pytest.fixture
def full_disk(monkeypatch):
    """Syncing a staged file fails while `full_disk.times` lasts."""

    def sync(path):
        if sync.times > 0:
            sync.times -= 1
            raise OSError(errno.ENOSPC, "No space left on device")

    sync.times = 0
    monkeypatch.setattr(save_job, "sync", sync)
    return sync


def test_a_write_that_fails_once_is_retried(host, run_dir, full_disk):
    full_disk.times = 1
    host.run(Job(steps=2), run_dir, callbacks=[saver()])
    assert (toy.checkpoints(run_dir), sw.read_incidents(run_dir), full_disk.times) == (["2"], [], 0)
    assert sw.latest_checkpoint(run_dir)


def test_one_failed_save_is_reported_and_training_goes_on(host, run_dir, full_disk):
    full_disk.times = 3
    host.run(Job(steps=4), run_dir, callbacks=[saver()])
    (incident,) = sw.read_incidents(run_dir)
    assert (toy.checkpoints(run_dir), incident["action"]) == (["4"], "continue")
    assert "No space left on device" in incident["message"]


@pytest.mark.parametrize("steps", [3, 100])
def test_a_disk_that_stays_full_is_loud_and_what_was_there_stays(host, run_dir, full_disk, steps):
    host.run(Job(steps=2), run_dir, callbacks=[saver(num_checkpoints_to_keep=1)])
    full_disk.times = 10**6
    with pytest.raises(sw.CheckpointError, match=r"No space left on device; .* GB are free"):
        host.run(Job(steps=steps), run_dir, callbacks=[saver(num_checkpoints_to_keep=1)])
    assert {each.name for each in (run_dir / "checkpoints").iterdir()} == {
        "2",
        "latest",
        ".stepwatch-lock",
    }
    assert sw.latest_checkpoint(run_dir)
    assert sw.read_metrics(run_dir)[-1]["step"] <= 10


def test_a_background_write_holds_its_own_step_in_buffers_that_are_reused(run_dir, monkeypatch):
    release, write, buffers = threading.Event(), Staging.write, []

    def blocked(self, folder):
        buffers.append([each.data_ptr() for each in self.copies.values()])
        assert release.wait(60)
        return write(self, folder)

    class Release(sw.Callback):
        def on_step_end(self, run):
            if run.step == 4:
                seen.append(toy.checkpoints(run_dir) + list(run_dir.glob("*/latest")))
                release.set()

    seen, at_2, resumed = [], toy.Regressor(), toy.Regressor(seed=9)
    monkeypatch.setattr(Staging, "write", blocked)
    toy.train(run_dir, 4, callbacks=[saver(), Release()])
    assert (seen, buffers[0]) == ([[]], buffers[1])

    (run_dir / "checkpoints" / "4" / "manifest.json").unlink()
    toy.train(run_dir.with_name("short"), 2, model=at_2)
    toy.train(run_dir, 2, model=resumed)
    assert toy.same_weights(resumed, at_2)


def test_leftovers_of_a_killed_save_are_cleared_and_a_replaced_checkpoint_comes_back(run_dir):
    toy.train(run_dir, 2, callbacks=[saver()])
    folder = run_dir / "checkpoints"
    for leftover in (".stepwatch-staging-x", ".stepwatch-trash-1"):
        (folder / leftover).mkdir()
        (folder / leftover / "stepwatch-rank0.pt").touch()
    (folder / "2").rename(folder / ".stepwatch-replaced-2")
    assert sw.latest_checkpoint(folder).name == ".stepwatch-replaced-2"
    toy.train(run_dir, 2, callbacks=[saver()])
    assert {each.name for each in folder.iterdir()} == {"2", "latest", ".stepwatch-lock"}
    assert sw.read_incidents(run_dir) == []


@pytest.mark.slow
def test_a_short_kill_drill():
    output = python(
        ROOT / "benchmarks" / "kill_drill.py", "--kills", 10, "--troubled-kills", 0
    ).stdout
    assert "10 kills" in output
    assert "final weights differ: 0" in output


def test_a_crash_after_the_step_still_saves_it_unless_the_weights_were_swapped(tmp_path):
    for name, swaps in {"kept": False, "swapped": True}.items():
        model, watch = toy.watch(tmp_path / name, callbacks=[saver()])
        with pytest.raises(KeyError), watch:
            for batch in watch.batches(toy.batches(4), steps=4):
                watch.backward(model(*batch))
                watch.step()
                if watch.clock.step == 2:
                    if swaps:
                        model.load_state_dict(toy.Regressor(seed=1).state_dict())
                    raise KeyError
        assert toy.checkpoints(tmp_path / name) == ([] if swaps else ["2"])
