"""What each trainer puts into a checkpoint, and what can be done with it."""

import itertools
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim.swa_utils import AveragedModel
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.cli import app
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.hosts import TRAINERS
from tests.support.hosts.job import Job, TinyLM


def stepwatch(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


class Notes:
    def __init__(self):
        self.content = {
            "recent": deque(maxlen=2),
            "array": np.zeros(2, "int16"),
            "rate": np.float64(1),
        }

    def state_dict(self):
        return self.content

    def load_state_dict(self, state):
        self.content = state


@pytest.mark.slow
@pytest.mark.parametrize("style", ["totals", "outer loop", "no batches"])
@pytest.mark.parametrize("stop", [3, 4])
def test_the_plain_loop_saves_everything_that_its_body_changes(tmp_path, style, stop):
    def run(run_dir, *callbacks):
        model = toy.Regressor(dropout=0.2)
        model.net.insert(1, torch.nn.BatchNorm1d(8))
        first, *rest = model.parameters()
        optimizers = [
            torch.optim.SGD([first], 0.01, momentum=0.9),
            torch.optim.AdamW(rest, fused=True),
        ]
        schedulers = [
            torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 6]),
            torch.optim.lr_scheduler.LambdaLR(optimizers[1], lambda step: np.cos(step / 9)),
        ]
        ema, notes = AveragedModel(model), Notes()
        options = {"scheduler": schedulers, "state": {"ema": ema, "notes": notes}, "total_steps": 8}
        scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_interval=2)
        callbacks = [*callbacks, sw.CheckpointSaver()]
        _, watch = toy.watch(
            run_dir, model, optimizers, scaler=scaler, callbacks=callbacks, **options
        )
        loader = torch.utils.data.DataLoader(toy.batches(4), batch_size=None, shuffle=True)

        def step(batch):
            notes.content["recent"].append(watch.clock.step)
            watch.backward(model(*batch))
            watch.step()
            if style != "no batches":
                ema.update_parameters(model)

        with watch:
            if style == "totals":
                deque(map(step, watch.batches(loader, epochs=2)))
            while style == "outer loop" and not watch.should_stop:
                deque(map(step, watch.batches(loader)))
                torch.rand(
                    int(watch.clock.step % 4 == 0)
                )  # As an evaluation after each epoch would.
            while style == "no batches" and not watch.should_stop:
                step((torch.randn(4, 4), torch.randn(4, 1)))
        return model, ema, notes.content, scaler.get_scale()

    expected = run(tmp_path / "unbroken")
    run(tmp_path / "run", Ask("stop", stop))
    model, ema, notes, scale = run(tmp_path / "run")
    assert toy.manifest(tmp_path / "run")["starts"][1]["step"] == stop
    assert toy.same_weights(model, expected[0])
    assert toy.same_weights(ema, expected[1])
    assert (repr(notes["recent"]), notes["array"].dtype, scale) == (
        repr(expected[2]["recent"]),
        "int16",
        expected[3],
    )


def test_state_that_would_need_code_to_load_is_refused_at_the_first_save(run_dir):
    notes = Notes()
    notes.content["path"] = Path("x")
    _, watch = toy.watch(run_dir, callbacks=[sw.CheckpointSaver()], state={"notes": notes})
    with pytest.raises(sw.CheckpointError, match=r"state/notes/path is a PosixPath"), watch:
        watch.step()


def test_torchs_own_tools_read_a_plain_checkpoint(run_dir):
    model = toy.Regressor()
    toy.train(run_dir, 2, model=model, callbacks=[sw.CheckpointSaver()])
    dcp_to_torch_save(sw.latest_checkpoint(run_dir), "all.pt")
    assert torch.equal(torch.load("all.pt")["model/net.0.weight"], model.net[0].weight)


def test_a_random_stream_is_told_that_its_resume_may_not_be_exact(run_dir, said):
    class Stream:
        def __iter__(self):
            return ((torch.randn(4, 4), torch.randn(4, 1)) for _ in itertools.count())

    for steps in (3, 4):
        toy.train(
            run_dir,
            steps,
            data=Stream(),
            model=toy.Regressor(0.5),
            callbacks=[sw.CheckpointSaver()],
        )
    assert len(said("may not be exact: the data stream draws from the global")) == 1


def test_hugging_face_is_told_when_its_resume_may_not_be_exact(run_dir, said):
    from tests.support.hosts import huggingface

    for steps in (3, 4):
        huggingface.run(Job(steps=steps, noisy=True), run_dir, callbacks=[sw.CheckpointSaver()])
    assert len(said("may not be exact: the dataset draws from the global")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_export_loads_into_the_bare_model(host, run_dir, weights_only):
    saver = sw.CheckpointSaver(weights_only=weights_only)
    trained = host.run(Job(steps=2, compiled=True), run_dir, callbacks=[saver]).model
    for source in (run_dir / "checkpoints" / "latest", sw.latest_checkpoint(run_dir), run_dir):
        assert stepwatch("export", source, "out.safetensors").exit_code == 0
        bare = TinyLM()
        bare.load_state_dict(load_file("out.safetensors"))
        assert toy.digest(bare) == toy.digest(trained)


def test_verify_names_the_damage_and_exits_non_zero(run_dir):
    toy.train(run_dir, 2, callbacks=[sw.CheckpointSaver(save_interval=1)])
    folder = run_dir / "checkpoints"
    assert [
        stepwatch("verify", each).exit_code for each in (run_dir, folder, folder / "latest")
    ] == [0] * 3
    (folder / "ep0-ba1" / "objects.pt").unlink()
    result = stepwatch("verify", folder)
    assert result.exit_code == 1
    assert result.output == "ep0-ba2: ok (step 2)\nep0-ba1: DAMAGED: objects.pt is missing\n"
    for arguments, message in [
        (("verify", "nowhere"), "there is no checkpoint"),
        (("export", folder / "ep0-ba1", "out"), "is damaged"),
        (("export", folder, "no/such/folder"), "cannot write"),
    ]:
        result = stepwatch(*arguments)
        assert (result.exit_code, message in result.output) == (1, True)


@pytest.mark.parametrize("trainer", TRAINERS.params)
def test_latest_checkpoint_fits_a_trainer_without_stepwatch(trainer, run_dir):
    host = TRAINERS[trainer]
    host.run(Job(steps=4), run_dir, callbacks=[sw.CheckpointSaver()])
    model, passes = host.Model(), []
    model.up.register_forward_hook(lambda *_: passes.append(1))
    checkpoint = sw.latest_checkpoint(run_dir)
    resumed = host.run(Job(steps=6), run_dir, model=model, attach=False, checkpoint=checkpoint)
    holder = resumed.trainer.state if trainer == "composer" else resumed.trainer
    optimizer = getattr(holder, "optimizer", None) or holder.optimizers[0]
    assert optimizer.state_dict()["state"][0]["step"] == 6
    assert len(passes) == 2


@pytest.mark.parametrize("trainer", TRAINERS.params)
def test_the_users_own_choice_of_checkpoint_stands(trainer, run_dir):
    def run(**options):
        saver = sw.CheckpointSaver(save_interval=2, overwrite=True)
        return (
            TRAINERS[trainer]
            .run(Job(dropout=0.2, shuffle=True), run_dir, callbacks=[saver], **options)
            .model
        )

    unbroken = run()
    entry = {"lightning": "lightning.ckpt", "composer": "composer.pt"}.get(trainer, "")
    assert toy.same_weights(
        run(checkpoint=str(run_dir / "checkpoints" / "ep0-ba2" / entry)), unbroken
    )
    assert toy.manifest(run_dir)["starts"][1]["step"] == 2


def test_hugging_face_saves_once_keeps_its_best_and_loads_it_at_the_end(run_dir, tmp_path):
    from transformers import GPT2LMHeadModel, TrainerCallback

    from tests.hosts.huggingface.test_trainer import gpt2
    from tests.support.hosts import huggingface

    class Saves(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            saves.append((state.global_step, sw.latest_checkpoint(run_dir).name))

    saves = []
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    own = {
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": 1,
        "trainer_callbacks": [Saves()],
    }
    for steps in (4, 8):
        trainer = huggingface.trainer_for(
            Job(steps=steps, evaluate_every=2), tmp_path / "out", gpt2(), **best, **own
        )
        saver = sw.CheckpointSaver(filename="{batch}", save_interval=4, num_checkpoints_to_keep=1)
        sw.attach(trainer, callbacks=[saver], run_dir=run_dir)
        trainer.train()

    assert saves == [(step, str(step)) for step in (2, 4, 6, 8)]
    losses = toy.series(run_dir, "eval/loss")
    assert max(losses, key=losses.get) == 4  # The last of the first launch.
    assert toy.checkpoints(run_dir) == ["4", "8"]
    assert sorted(link.readlink().name for link in (tmp_path / "out").iterdir()) == ["4", "8"]
    assert trainer.state.best_model_checkpoint == str(run_dir / "checkpoints" / "4")
    assert toy.same_weights(
        GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint), trainer.model
    )
    assert stepwatch("export", run_dir / "checkpoints" / "4", "out.safetensors").exit_code == 0
    gpt2().load_state_dict(load_file("out.safetensors"))


def test_lightnings_model_checkpoint_and_load_from_checkpoint_keep_working(run_dir, tmp_path):
    import lightning.pytorch as pl

    from tests.support.hosts import lightning

    job = Job(evaluate_every=2)
    own = pl.callbacks.ModelCheckpoint(tmp_path / "own", monitor="loss")
    trainer = lightning.trainer_for(job, ".", callbacks=[own], enable_checkpointing=True)
    sw.attach(trainer, callbacks=[sw.CheckpointSaver(num_checkpoints_to_keep=1)], run_dir=run_dir)
    trainer.fit(model := lightning.model_for(job))
    assert toy.checkpoints(run_dir) == ["ep1-ba6"]
    for path in (own.best_model_path, sw.latest_checkpoint(run_dir)):
        assert toy.same_weights(lightning.Model.load_from_checkpoint(path), model)


@pytest.mark.parametrize("stop", [3, 4])
def test_lightning_by_epochs_with_a_scheduler_that_steps_each_epoch(tmp_path, stop):
    from tests.support.hosts import lightning

    class ByEpoch(lightning.Model):
        def configure_optimizers(self):
            optimizer, scheduler = self.job.optimizer(self)
            return [optimizer], [scheduler]

    def run(name, *callbacks):
        job = Job(dropout=0.2, shuffle=True)
        trainer = lightning.trainer_for(job, ".", max_steps=-1, max_epochs=3, limit_val_batches=2)
        sw.attach(trainer, callbacks=[*callbacks, sw.CheckpointSaver()], run_dir=tmp_path / name)
        trainer.fit(model := lightning.model_for(job, ByEpoch))
        return model

    unbroken = run("unbroken")
    run("run", Ask("stop", stop))
    run("run", Ask("stop", 8))
    for _ in range(2):
        assert toy.same_weights(run("run"), unbroken)
    assert [start["end_step"] for start in toy.manifest(tmp_path / "run")["starts"]] == [
        stop,
        8,
        12,
        12,
    ]
    assert toy.series(tmp_path / "run", "eval/loss") == toy.series(
        tmp_path / "unbroken", "eval/loss"
    )
