import torch
import torch.distributed as dist
from composer import ComposerModel
from composer.core import DataSpec
from composer.utils.parallelism import FSDP2Config

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.support.hosts.composer import trainer_for
from tests.support.hosts.job import Job, TinyLM, dataset
from tests.support.toy import norm64


class Holder(ComposerModel):
    """Composer shards each child, and leaves the model itself whole."""

    def __init__(self):
        super().__init__()
        # A name that stepwatch leaves out, so that the keys are those of the bare model.
        self._original_module = TinyLM()

    def forward(self, batch):
        return self._original_module(**batch)

    def loss(self, outputs, batch):
        return outputs["loss"]


def sharded(run_dir):
    for steps in (3, 6):
        trainer = trainer_for(Job(steps), Holder(), parallelism_config={"fsdp": FSDP2Config()})
        assert trainer.state.fsdp_sharded_state_dict_enabled
        sw.attach(trainer, run_dir=run_dir, callbacks=[sw.GradMonitor(True), sw.CheckpointSaver()])
        trainer.fit()


def by_tokens(run_dir):
    job = Job(steps=1)
    data = DataSpec(job.train_loader(), get_num_tokens_in_batch=lambda _: 1 + 4 * dist.get_rank())
    trainer = trainer_for(job, train_dataloader=data, accumulate_train_batch_on_tokens=True)
    config = {"local_loss_format": "log", "device_local_norm_format": "log"}
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.TrainingStateMonitor(config)])
    trainer.fit()

    twin = TinyLM()
    loss = twin(**torch.utils.data.default_collate(dataset()[dist.get_rank() : 8 : 2]))["loss"]
    loss.backward()
    return [loss.item(), norm64(each.grad for each in twin.parameters())]


if __name__ == "__main__":
    serve({each.__name__: each for each in (sharded, by_tokens)})
