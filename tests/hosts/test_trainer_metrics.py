"""What a trainer logs while it trains reaches the run folder, the stoppers and no logger twice."""

import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.hosts.job import Job

pytestmark = pytest.mark.slow


def stopper():
    return {"callbacks": [sw.ThresholdStopper("reward/mean", 3, mode="max")]}


def test_in_hugging_face(run_dir):
    from transformers import Trainer

    from tests.support.hosts.huggingface import trainer_for

    class Logging(Trainer):
        def log(self, logs, *arguments):
            step = self.state.global_step
            own = {"reward/mean": step, "train/loss": -1.0, "sample": "text", "time": 7}
            super().log(logs | ({"eval_kl": step / 2} if "eval_loss" in logs else own), *arguments)

    trainer = trainer_for(Job(steps=30, log_every=2, evaluate_every=4), "out", cls=Logging)
    sw.attach(trainer, run_dir=run_dir, **stopper())
    trainer.train()
    assert toy.series(run_dir, "reward/mean") == {2: 2, 4: 4}
    assert toy.series(run_dir, "eval/kl") == {4: 2}
    assert toy.series(run_dir, "train/metric/train/loss") == {2: -1, 4: -1}
    assert min(toy.values(run_dir, "train/loss")) > 0
    assert not {"loss", "epoch", "sample", "train_runtime"} & sw.read_metrics(run_dir)[-1].keys()


def test_in_lightning(run_dir, tmp_path):
    import lightning.pytorch as pl

    from tests.support.hosts import lightning

    class Logging(lightning.Model):
        def training_step(self, batch, index):
            self.log("reward/mean", float(self.global_step + 1))
            self.log_dict({"index": float(index), "train/loss": -1.0}, on_epoch=True)
            if self.global_step == 1:
                self.log("once", 1.0)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            self.log("at_epoch_end", 5.0)

    job, logger = Job(steps=30, accumulate=2), pl.loggers.CSVLogger(tmp_path)
    trainer = lightning.trainer_for(job, tmp_path, logger=logger)
    sw.attach(trainer, run_dir=run_dir, **stopper())
    trainer.fit(lightning.model_for(job, Logging))
    assert toy.values(run_dir, "reward/mean") == [1, 2, 3, 4, 5, 6]
    assert toy.values(run_dir, "index")[:5] == [0.5, 2.5, 4.5, 6.5, 0.5]
    assert toy.series(run_dir, "once") == {2: 1}
    assert (toy.series(run_dir, "index_epoch")[4], toy.series(run_dir, "at_epoch_end")[4]) == (
        3.5,
        5,
    )
    assert min(toy.values(run_dir, "train/loss")) > 0
    header, *rows = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    column = header.split(",").index("reward/mean")
    assert sum(bool(row.split(",")[column]) for row in rows) == 6


@pytest.mark.composer
def test_in_composer(run_dir):
    from tests.support.hosts import composer

    class Logging(composer.Model):
        def loss(self, outputs, batch):
            self.steps = getattr(self, "steps", 0) + 1
            self.logger.log_metrics({"reward/mean": self.steps})
            return super().loss(outputs, batch)

    composer.run(Job(steps=30), run_dir, model=Logging(), **stopper())
    assert toy.values(run_dir, "reward/mean") == [1, 2, 3, 4, 5, 6]
    assert not [key for key in sw.read_metrics(run_dir)[-1] if "trainer/" in key or "loss/" in key]
