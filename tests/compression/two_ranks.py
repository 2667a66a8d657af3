"""On each of two ranks: compression under DDP and FSDP2, in every host."""

import hashlib
from functools import partial

import torch

import stepwatch as sw
from tests.compression.helpers import Seen, whole, zeros
from tests.hosts.ranks.launch import serve
from tests.support.callbacks import Ask
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job


def fingerprint(tensors):
    return hashlib.sha256(b"".join(whole(each).numpy().tobytes() for each in tensors)).hexdigest()


def masks(run):
    run.host.layers.settle()
    weights = [run.model.up.weight, run.model.down.weight, run.model.embed.weight]
    return sum(map(zeros, weights)), fingerprint(whole(each) == 0 for each in weights)


def train(host, parallel, run_dir, *extra):
    recipe = [
        sw.MagnitudePruningModifier(0.75, apply_globally=True, end=4),
        sw.OutputDistillationModifier(host.Model(), targets="up"),
        sw.QuantizationModifier(targets=["up", "down"], start=5),
    ]
    seen = Seen(masks)
    callbacks = [sw.Compression(recipe), sw.DisableHalfPrecision(), sw.CompressionMonitor(4)]
    callbacks += [sw.CheckpointSaver(), seen, *extra]
    job = Job(8, accumulate=2, parallel=parallel, evaluate_every=2)
    model = host.run(job, run_dir, callbacks=callbacks).model
    return {"masks": seen.values, "weights": fingerprint(model.parameters())}


def resumed(host, parallel, run_dir):
    for step in (2, 6):
        train(host, parallel, run_dir, Ask("stop", step))
    return train(host, parallel, run_dir)


def rolled_back(run_dir):
    return train(HOSTS["loop"], "fsdp2", run_dir, sw.Rollback(), Ask("rollback", 6))


class Idle(sw.Callback):
    """Keeps the first weights of the second rank at zero for two steps, without pruning them."""

    def on_after_update(self, run):
        if run.step <= 2 and run.rank:
            run.model.up.weight.to_local().detach()[0] = 0


def idle_weights(run_dir):
    """Lightning's own checkpoint has the state of rank 0 alone."""
    checkpoint = None
    for steps in (2, 4):
        callbacks = [sw.Compression(sw.MagnitudePruningModifier(0.25, targets="up", end=0)), Idle()]
        job = Job(steps, parallel="fsdp2")
        done = HOSTS["lightning"].run(
            job, run_dir, callbacks=callbacks, saves=True, checkpoint=checkpoint
        )
        checkpoint = done.checkpoint()
        torch.distributed.barrier()
        yield zeros(done.model.up.weight)


if __name__ == "__main__":
    scenarios = {"rolled_back": rolled_back}
    if "lightning" in list(HOSTS):
        scenarios["idle"] = lambda run_dir: list(idle_weights(run_dir))
    for name, host in HOSTS.items():
        for parallel in ("ddp", "fsdp2"):
            scenarios[f"{name}-{parallel}"] = partial(train, host, parallel)
            scenarios[f"{name}-{parallel}-resumed"] = partial(resumed, host, parallel)
    serve(scenarios)
