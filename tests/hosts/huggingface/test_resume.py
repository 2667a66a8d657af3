"""What the Trainer's ecosystem expects of checkpoints and of repeated calls to `train()`."""

from pathlib import Path

import pytest
from transformers import Trainer, TrainerCallback

import stepwatch as sw
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.hosts import huggingface
from tests.support.hosts.job import Job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("save_folder", [None, "memory://on-save"])
def test_on_save_finds_the_checkpoint_in_output_dir(run_dir, save_folder):
    found = []

    class Uploads(TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            found.append((state.global_step, (folder / "model.safetensors").stat().st_size > 0))

    trainer = huggingface.trainer_for(
        Job(steps=4), "out", trainer_callbacks=[Uploads()], save_strategy="steps", save_steps=2
    )
    saver = sw.CheckpointSaver(save_folder, num_checkpoints_to_keep=1)
    sw.attach(trainer, callbacks=[saver], run_dir=run_dir, sinks=[])
    trainer.train()
    assert found == [(2, True), (4, True)]
    assert all(path.exists() for path in Path("out").glob("checkpoint-*"))


def test_each_trial_of_a_search_is_a_run_of_its_own(run_dir):
    def rebuilt(model, args, optimizers, **others):
        return Trainer(args=args, model_init=lambda _: huggingface.Model(), **others)

    def search(callbacks):
        trainer = huggingface.trainer_for(Job(steps=4, evaluate_every=4), "out", cls=rebuilt)
        if callbacks:
            sw.attach(trainer, callbacks=callbacks, run_dir=run_dir, sinks=[])
        rates, losses = iter([1e-4, 1e-2]), []
        trainer.hyperparameter_search(
            lambda _: {"learning_rate": next(rates)},
            lambda metrics: losses.append(metrics["eval_loss"]) or losses[-1],
            n_trials=2,
            backend="optuna",
        )
        return losses

    bare = search([])
    assert search([sw.CheckpointSaver()]) == bare
    assert len(set(bare)) == 2
    folders = [run_dir, run_dir / "trials/002"]
    assert [toy.manifest(each)["settings"]["lr/group0"] for each in folders] == [1e-4, 1e-2]


class ReusesBatches(Trainer):
    """Trains twice on each batch that it keeps, as GRPO does with `num_iterations=2`."""

    kept = None

    def training_step(self, model, inputs, *args):
        if self.kept is None or self.state.global_step % 2 == 0:
            self.kept = [dict(inputs)]
        return super().training_step(model, self.kept[0], *args)


@pytest.mark.parametrize(("step", "warnings"), [(3, 1), (4, 0)])
def test_batches_that_the_trainer_kept_for_the_next_step_are_missed(run_dir, said, step, warnings):
    for callbacks in ([Ask("preemption", step)], []):
        trainer = huggingface.trainer_for(Job(), "out", cls=ReusesBatches)
        sw.attach(
            trainer,
            callbacks=[*callbacks, sw.Preemption(exit_code=None)],
            run_dir=run_dir,
            sinks=[],
        )
        trainer.train()
    assert (
        len(said("may not be exact: ReusesBatches kept batches for later steps in kept"))
        == warnings
    )
