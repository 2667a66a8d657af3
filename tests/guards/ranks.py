"""The guards' scenarios on two ranks. They run in the launch that every host has anyway."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import stepwatch as sw
from tests.support.faults import (
    BadGradient,
    BadLoss,
    BadWeights,
    FlipsBit,
    Slow,
    States,
    SteadyJob,
    with_nan,
)
from tests.support.hosts.job import Job, dataset


def faults(host, parallel, run_dir):
    states = States()
    callbacks = [
        BadLoss([3], rank=1),
        BadGradient([6], rank=1),
        BadLoss([42], 100, rank=1),
        BadWeights([47]),
        sw.NonFiniteGuard(keep_batch=True),
        sw.SpikeGuard(),
        sw.Rollback(every=20),
        sw.CheckpointSaver(save_interval=50),
        states,
    ]
    host.run(SteadyJob(steps=60, accumulate=2, parallel=parallel), run_dir, callbacks=callbacks)
    return {"unchanged": states.unchanged, "is_restored": states.restored == {57: states.after[20]}}


def causes(host, parallel, run_dir):
    """A bad sample, and a bit that flips in a gradient on rank 1."""
    job = Job(steps=7, accumulate=2, dropout=0.01, seed=1, parallel=parallel)
    job.train_data = lambda: with_nan(21)
    guarded, sound = States(), States()
    flip = FlipsBit(4, bit=20, in_gradient=parallel == "ddp", rank=1)
    host.run(job, run_dir, callbacks=[flip, sw.RerunGuard(every=1), guarded])
    host.run(job, run_dir.with_name(f"sound-{parallel}"), callbacks=[sound])
    return guarded.after == sound.after


def drift(host, run_dir):
    class Drifts(sw.Callback):
        def on_after_update(self, run):
            run.model.up.bias.data += 1e-3 * (run.step == 5 and run.rank == 1)

    states = States()
    guards = [sw.RerunGuard(on_drift="majority"), sw.Rollback(every=5)]
    host.run(SteadyJob(steps=14, parallel="ddp"), run_dir, callbacks=[Drifts(), *guards, states])
    return states.after[14]


def give_up(host, run_dir):
    with pytest.raises(sw.GuardError) as raised:
        host.run(Job(steps=20, parallel="ddp"), run_dir, callbacks=[BadLoss([*range(20)], rank=1)])
    return str(raised.value)


def early_stop(host, run_dir):
    class EitherSide(sw.Callback):
        def on_stage_start(self, run):
            run.log({"eval/score": 10 - run.step - 6 * run.rank})

    callbacks = [EitherSide(), sw.ThresholdStopper("eval/score", 3)]
    host.run(Job(steps=20, evaluate_every=1, parallel="ddp"), run_dir, callbacks=callbacks)


class SlowData:
    def __init__(self):
        self._samples = dataset()

    def __len__(self):
        return len(self._samples)

    def __getitem__(self, index):
        time.sleep(0.015 * (dist.get_rank() == 1))
        return self._samples[index]


def slow(host, parallel, cause, run_dir):
    job, model = Job(steps=14, parallel=parallel), None
    callbacks = [sw.StragglerDetector(window=4)]
    if cause == "data":
        job.train_data = SlowData
    elif cause == "forward":
        callbacks.append(Slow(0.06, rank=1))
    else:
        model = host.Model()
        model.gain.register_hook(lambda _: time.sleep(0.06 * (dist.get_rank() == 1)))
    if parallel == "ddp":  # With a buffer, DDP waits for the other rank in the forward pass too.
        model = model or host.Model()
        model.register_buffer("unused", torch.zeros(1))
    host.run(job, run_dir, model=model, callbacks=callbacks)


SLOW = [("ddp", "data"), ("ddp", "forward"), ("ddp", "backward"), ("fsdp2", "forward")]


def scenarios(host):
    return {
        **{f"faults-{each}": partial(faults, host, each) for each in ("ddp", "fsdp2")},
        **{f"slow-{'-'.join(each)}": partial(slow, host, *each) for each in SLOW},
        **{f"causes-{each}": partial(causes, host, each) for each in ("ddp", "fsdp2")},
        "drift": partial(drift, host),
        "give_up": partial(give_up, host),
        "early_stop": partial(early_stop, host),
    }
