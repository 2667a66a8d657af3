"""Whether a folder holds the run that the script asks for, and what happens if it does not."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import stepwatch as sw
from stepwatch.checkpoint import manifest, ownership
from tests.checkpoint.test_settings import TunedJob
from tests.support import toy
from tests.support.crashes import crash, saving


@pytest.fixture
def new_process():
    """Makes the next launch look like one from another process."""
    return lambda: (ownership._made_here.clear(), ownership._owners.clear())


def launches(folder):
    return [(each["step"], each["end_step"]) for each in toy.manifest(folder)["starts"]]


def test_a_finished_run_says_that_nothing_was_trained(host, run_dir, said):
    first = host.run(TunedJob(steps=2), run_dir, callbacks=saving(9)).model
    assert toy.same_weights(first, host.run(TunedJob(steps=2), run_dir, callbacks=saving(9)).model)
    (warning,) = said("nothing was trained")
    assert "resume=False" in warning


def test_a_named_folder_with_another_finished_run_is_refused(host, run_dir, new_process):
    host.run(TunedJob(steps=2), run_dir, callbacks=saving(9))
    new_process()
    with pytest.raises(sw.CheckpointError, match=r"finished.*lr was 0.05 and is now 0.01"):
        host.run(TunedJob(steps=2, lr=0.01), run_dir, callbacks=saving(9))
    assert launches(run_dir) == [(0, 2)]


@pytest.mark.parametrize("is_one_process", [True, False])
def test_a_sweep_in_the_default_folder_trains_each_run(host, new_process, is_one_process):
    def sweep():
        for lr in (0.05, 0.01):
            if not is_one_process:
                new_process()
            yield toy.digest(host.run(TunedJob(steps=2, lr=lr), None, callbacks=saving(9)).model)

    expected = [
        toy.digest(host.run(TunedJob(steps=2, lr=lr), f"{lr}").model) for lr in (0.05, 0.01)
    ]
    assert list(sweep()) == expected
    assert list(sweep()) == expected
    assert [launches(each) for each in sorted(Path("runs").iterdir())] == [[(0, 2), (2, 2)]] * 2


def fold(number, run_dir=None, crashes_after=None, steps=4):
    data = TensorDataset(*toy.batches(1, 24)[0])
    loader = DataLoader(Subset(data, [i for i in range(24) if i % 3 != number]), 4, shuffle=True)
    model = toy.Regressor(dropout=0.2)
    toy.train(run_dir, steps, data=loader, model=model, callbacks=saving(2, crashes_after))
    return toy.digest(model)


def test_folds_of_one_size_are_runs_of_their_own_and_each_resumes(new_process):
    expected = [fold(number, f"alone{number}") for number in range(3)]
    fold(0)
    crash(fold, 1, crashes_after=3)
    new_process()
    assert [fold(number) for number in range(3)] == expected
    assert [launches(each) for each in sorted(Path("runs").iterdir())] == [
        [(0, 4), (4, 4)],
        [(0, 3), (2, 4)],
        [(0, 4)],
    ]


def test_a_longer_run_with_other_data_is_refused_only_in_the_same_process(run_dir, new_process):
    fold(0, run_dir)
    with pytest.raises(sw.CheckpointError, match="the data differs"):
        fold(1, run_dir, steps=8)
    new_process()
    fold(1, run_dir, steps=8)
    assert launches(run_dir) == [(0, 4), (4, 8)]


def test_a_copy_whose_link_became_a_folder_keeps_its_limit(run_dir):
    toy.train(run_dir, 2, callbacks=saving(1, num_checkpoints_to_keep=2))
    copy = shutil.copytree(run_dir, run_dir.with_name("copy"))
    toy.train(copy, 6, callbacks=saving(1, num_checkpoints_to_keep=2))
    assert toy.checkpoints(copy) == ["ep0-ba5", "ep0-ba6"]
    assert (copy / "checkpoints/latest").readlink() == Path("ep0-ba6")


@pytest.mark.parametrize("content", [b"", b'{"format": ', b"\0\0\0\0"])
def test_a_damaged_run_json_does_not_block_a_resume(run_dir, content):
    crash(toy.train, run_dir, callbacks=saving(2, 3, num_checkpoints_to_keep=1))
    (run_dir / "run.json").write_bytes(content)
    toy.train(run_dir, callbacks=saving(2, num_checkpoints_to_keep=1))
    assert launches(run_dir) == [(2, 6)]
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3, 4, 5, 6]
    assert toy.checkpoints(run_dir) == ["ep0-ba6"]


def test_a_save_does_not_read_the_earlier_manifests_again(run_dir, monkeypatch):
    reads, decode = [], manifest.Manifest.decode
    monkeypatch.setattr(manifest.Manifest, "decode", lambda *a: reads.append(a) or decode(*a))
    toy.train(run_dir, 12, callbacks=saving(1))
    assert len(reads) <= 12


def test_by_default_a_loop_without_epochs_saves_every_30_minutes(run_dir, fake_time):
    model, watch = toy.watch(run_dir, total_steps=7, callbacks=[sw.CheckpointSaver()])
    with watch:
        for batch in toy.batches(7):
            fake_time.sleep(11 * 60)
            watch.backward(model(*batch))
            watch.step()
    assert toy.checkpoints(run_dir) == ["ep0-ba3", "ep0-ba6", "ep0-ba7"]


@pytest.mark.parametrize("varies", ["initialization", "coefficient"])
def test_models_that_differ_in_no_setting_get_runs_of_their_own(new_process, varies):
    def member(number, run_dir=None):
        model = toy.Regressor(seed=number if varies == "initialization" else 0)
        torch.manual_seed(0)
        model.weight_of_loss = 1.0 + number * (varies == "coefficient")
        model.register_forward_hook(lambda module, _, loss: loss * module.weight_of_loss)
        toy.train(run_dir, 2, model=model, callbacks=saving(9))
        return toy.digest(model)

    expected = [member(number, f"alone{number}") for number in range(3)]
    for _ in range(2):
        assert [member(number) for number in range(3)] == expected
        new_process()
    assert len(list(Path("runs").iterdir())) == 3


def test_a_script_with_two_phases_stays_one_run(new_process):
    for seed in range(2):
        model = toy.Regressor(seed=seed)  # As if it were not seeded.
        torch.manual_seed(0)
        for steps in (2, 4):
            toy.train(None, steps, model=model, callbacks=saving(9))
        new_process()
    (folder,) = Path("runs").iterdir()
    assert launches(folder) == [(0, 2), (2, 4), (4, 4), (4, 4)]
