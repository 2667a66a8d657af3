"""Lightning's `ddp_spawn`, which pickles the trainer for its workers."""

import contextlib
import sys
from pathlib import Path

from torch.multiprocessing import ProcessRaisedException

import stepwatch as sw
from tests.support.hosts.job import Job
from tests.support.hosts.lightning import Model, model_for, trainer_for


class Crashing(Model):
    def training_step(self, batch, index):
        return 1 / 0


def attached(run_dir):
    trainer = trainer_for(Job(), ".", strategy="ddp_spawn", devices=2)
    return trainer, sw.attach(trainer, callbacks=[sw.GradMonitor(True)], run_dir=run_dir)


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), model_for(Job())
    trainer, handle = attached(folder / "fit")
    trainer.fit(model)
    trainer.test(model)
    handle.log({"late": 1})
    with contextlib.suppress(ProcessRaisedException):
        attached(folder / "crash")[0].fit(model_for(Job(), Crashing))
