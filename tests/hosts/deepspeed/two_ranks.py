"""What is particular to DeepSpeed, on two ranks."""

import sys
from functools import partial
from unittest import mock

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.hosts.ranks.ways import Digests
from tests.support.callbacks import Ask
from tests.support.faults import BadLoss, BadWeights, SteadyJob
from tests.support.hosts import deepspeed
from tests.support.hosts.job import Job, TinyLM
from tests.support.toy import digest


def fp16(stage, run_dir):
    job = Job(accumulate=2, precision="fp16", parallel=stage)
    bare = digest(deepspeed.watch(job, run_dir, attach=False).model)
    return digest(deepspeed.watch(job, run_dir).model) == bare


def nan_in_bf16(stage, run_dir):
    """Here DeepSpeed would not skip the step by itself."""
    seen, job = Digests(), Job(precision="bf16", parallel=stage)
    deepspeed.watch(job, run_dir, callbacks=[BadLoss([3], rank=1), seen])
    return [step for step in range(2, 7) if seen.after[step] == seen.after[step - 1]]


def back_to_a_checkpoint(host, stage, run_dir):
    """The launch that diverges has no snapshot from before."""
    job, first, second = SteadyJob(steps=64, parallel=stage), Digests(), Digests()
    guards = lambda: [sw.CheckpointSaver(save_interval=20), sw.SpikeGuard(), sw.Rollback(every=20)]  # noqa: E731
    stop = Ask("stop", 49)
    host.run(job, run_dir, callbacks=[*guards(), BadWeights([47]), stop, first])
    host.run(job, run_dir, callbacks=[*guards(), second])
    return [
        [step for step in first.after if first.after[step] == each]
        for each in second.restored.values()
    ]


def frozen_layer(run_dir):
    model = TinyLM()
    model.up.register_forward_hook(lambda module, inputs, output: output.detach())
    deepspeed.watch(Job(steps=70, parallel="zero2"), run_dir, model=model)


def full_disk(run_dir):
    def save(engine, state, path):
        if "pp_rank_1" in path:
            raise OSError("No space left on device")

    with mock.patch("deepspeed.runtime.checkpoint_engine.TorchCheckpointEngine.save", save):
        deepspeed.watch(Job(parallel="zero2"), run_dir, callbacks=[sw.CheckpointSaver()])


if __name__ == "__main__":
    scenarios = {"frozen_layer": frozen_layer}
    for stage in ("zero1", "zero2", "zero3"):
        scenarios |= {
            f"{each.__name__}-{stage}": partial(each, stage) for each in (fp16, nan_in_bf16)
        }
    for name, stage in (("watched", "zero3"), ("trainer", "zero2")):
        scenarios[f"back-{name}"] = partial(back_to_a_checkpoint, getattr(deepspeed, name), stage)
    serve({"full_disk": full_disk} if sys.argv[2:] else scenarios)
