"""A resume keeps what depends on metrics: best checkpoints, schedulers and early stopping."""

import contextlib

import pytest
import torch

import stepwatch as sw
from tests.checkpoint.stop_and_go import Interrupt
from tests.support import toy
from tests.support.hosts import loop
from tests.support.hosts.job import Job, dataset

# The loss falls, so with these the first evaluation is the best and no later one improves.
FIRST_IS_BEST = {"metric_for_best_model": "loss", "greater_is_better": True}


def finish(run, at):
    """Preempt at `at`, resume, and return what `run` gives."""
    with contextlib.suppress(SystemExit):
        run([Interrupt(at), sw.Preemption()])
    return run([sw.Preemption()])


def test_the_best_checkpoint_survives_a_preemption_in_its_evaluation(host, run_dir):
    def run(callbacks):
        saver = sw.CheckpointSaver(
            filename="{batch}", num_checkpoints_to_keep=1, monitor="eval/loss", mode="max"
        )
        host.run(Job(steps=7, evaluate_every=2), run_dir, callbacks=[*callbacks, saver])

    finish(run, "2v")
    assert (2 in toy.series(run_dir, "eval/loss")) == (host is not loop)
    assert "2" in toy.checkpoints(run_dir)


@pytest.mark.parametrize("at", ["2v", "5"])
def test_hugging_faces_best_model_and_patience_survive(run_dir, at):
    from transformers import EarlyStoppingCallback

    from tests.support.hosts import huggingface

    def run(callbacks):
        options = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
        options["trainer_callbacks"] = [EarlyStoppingCallback(2)]
        trainer = huggingface.trainer_for(
            Job(steps=20, evaluate_every=2), "out", **FIRST_IS_BEST, **options
        )
        sw.attach(
            trainer,
            callbacks=[*callbacks, sw.CheckpointSaver(num_checkpoints_to_keep=1)],
            run_dir=run_dir,
        )
        trainer.train()
        return trainer

    at_2 = huggingface.run(Job(steps=2), run_dir, attach=False).model
    for trainer in (finish(run, at), run([])):
        assert (trainer.state.best_global_step, trainer.state.global_step) == (2, 6)
        assert toy.digest(trainer.model) == toy.digest(at_2)
    assert toy.checkpoints(run_dir) == ["ep0-ba2", "ep1-ba6"]


def test_hugging_faces_own_limit_holds_where_no_saver_sets_one(run_dir):
    from tests.support.hosts import huggingface

    trainer = huggingface.trainer_for(
        Job(), "out", save_strategy="steps", save_steps=1, save_total_limit=2
    )
    sw.attach(trainer, callbacks=[sw.Preemption()], run_dir=run_dir)
    trainer.train()
    assert toy.checkpoints(run_dir) == ["ep1-ba5", "ep1-ba6"]


@pytest.mark.parametrize("at", ["2", "6"])
def test_hugging_face_goes_on_in_the_right_pass_of_a_stream(tmp_path, at):
    from tests.support.hosts import huggingface

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(dataset())

    def run(callbacks, name="run"):
        trainer = huggingface.trainer_for(Job(steps=10), "out")
        trainer.train_dataset = Stream()
        sw.attach(trainer, callbacks=callbacks, run_dir=tmp_path / name)
        trainer.train()
        return toy.digest(trainer.model)

    assert finish(run, at) == run([], "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("at", ["2", "4", "6"])
def test_lightnings_epoch_metrics_best_checkpoint_and_patience_survive(tmp_path, at):
    import lightning.pytorch as pl

    from tests.support.hosts import lightning

    class Plateau(lightning.Model):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            self.log("epoch_loss", loss, on_epoch=True, on_step=False)
            return loss

        def configure_optimizers(self):
            optimizer, _ = self.job.optimizer(self)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": self.plateau, "monitor": "epoch_loss"}]

    def run(callbacks, name="run"):
        best = pl.callbacks.ModelCheckpoint(monitor="loss", mode="max")
        own = [best, pl.callbacks.EarlyStopping("loss", mode="max", patience=2)]
        options = {"max_steps": -1, "max_epochs": 9, "limit_val_batches": None, "callbacks": own}
        logger = pl.loggers.CSVLogger(tmp_path / f"{name}-logs")
        trainer = lightning.trainer_for(
            Job(), ".", logger=logger, enable_checkpointing=True, **options
        )
        sw.attach(trainer, callbacks=[*callbacks, sw.CheckpointSaver()], run_dir=tmp_path / name)
        trainer.fit(model := lightning.model_for(Job(), Plateau))
        return (
            toy.digest(model),
            model.plateau.best,
            trainer.global_step,
            best.best_model_path[-19:],
        )

    unbroken = run([], "unbroken")
    assert unbroken[2:] == (12, "epoch=0-step=4.ckpt")
    assert finish(run, at) == run([]) == unbroken


def test_a_loop_with_counters_of_its_own_is_told_what_a_resume_needs(run_dir, said):
    for _ in range(2):
        model, watch = toy.watch(run_dir, callbacks=[sw.CheckpointSaver()])
        with watch:
            for batch in watch.batches(toy.batches(2)):
                watch.backward(model(*batch))
                watch.step()
    assert len(said("Start them from watch.clock.epoch")) == 1
