"""A pipeline of two stages, and ranks that fall out of step."""

import contextlib
import math
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import stepwatch as sw
from stepwatch.config.loading import load_config
from stepwatch.config.registry import CALLBACKS
from tests.hosts.ranks.launch import serve
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadWeights
from tests.test_contract import REQUIRED

CLIP = 8.0


def stage_of(index):
    """Both stages use the same names."""
    torch.manual_seed(index)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1 if index else 4))


def train(way, run_dir, *, data=None, schedule=ScheduleGPipe, clip=None, **options):
    rank, data = dist.get_rank(), data or toy.batches(8)
    model = stage_of(rank)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = schedule(stage, 2, loss_fn=nn.functional.mse_loss)
    options = {"run_dir": run_dir, "sinks": [], **options}
    if way == "watch":
        with sw.Watch(model, optimizer, clip_norm=clip, **options) as watch:
            for x, y in watch.batches(data, epochs=1):
                schedule.step(target=y) if rank else schedule.step(x)
                watch.step()
        return toy.digest(model)
    with sw.observe(model, optimizer, **options) if way else contextlib.nullcontext():
        for x, y in data:
            schedule.step(target=y) if rank else schedule.step(x)
            optimizer.step()
            optimizer.zero_grad()
    return toy.digest(model)


def harmless(way, run_dir):
    bare = train(None, None, schedule=Schedule1F1B)
    return train(way, run_dir, schedule=Schedule1F1B, callbacks=[sw.GradMonitor(True)]) == bare


def nan(way, run_dir):
    data = toy.batches(8)
    data.insert(2, (data[0][0], data[0][1] * math.nan))
    return train(way, run_dir, data=data) == train(None, None)


def clipped(run_dir):
    train("watch", run_dir, clip=CLIP)


def resumed(run_dir):
    saver = lambda: sw.CheckpointSaver(save_interval=3)  # noqa: E731
    train("watch", run_dir, callbacks=[saver(), Ask("stop", 5)])
    return train("watch", run_dir, callbacks=[saver()]) == train(None, None)


def rolled_back(run_dir):
    callbacks = [BadWeights([47], -60), sw.SpikeGuard(), sw.Rollback(every=20)]
    train("watch", run_dir, data=toy.batches(64, size=64), callbacks=callbacks)


def supported(run_dir):
    failures = {}
    for key, cls in CALLBACKS.built_in.items():
        config = run_dir.with_name(f"{key}-{dist.get_rank()}.yaml")
        config.write_text(f"callbacks:\n  {key}: {REQUIRED.get(key, '')}")
        try:
            train("watch", run_dir / key, callbacks=load_config(config).callbacks, defaults=False)
        except sw.UnsupportedError:
            continue
        dist.barrier()
        failures[key] = toy.manifest(run_dir / key)["starts"][0]["callbacks"][cls.__name__][
            "failures"
        ]
    return failures


class Stream:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)


def uneven(kind, accumulate, run_dir):
    data = kind(toy.batches(5 + 2 * dist.get_rank(), seed=dist.get_rank()))
    model = nn.parallel.DistributedDataParallel(toy.Regressor())
    watch = toy.train(run_dir, data=data, epochs=2, model=model, accumulate=accumulate)
    return [watch.clock.step, watch.clock.epoch, toy.digest(model)]


def joined(run_dir):
    model = nn.parallel.DistributedDataParallel(toy.Regressor())
    optimizer = torch.optim.SGD(model.parameters())
    with sw.observe(model, optimizer, run_dir=run_dir, sinks=[]), model.join():
        for batch in toy.batches(2 + dist.get_rank()):
            model(*batch).backward()
            optimizer.step()
    return toy.digest(model)


def evaluates_alone(run_dir):
    model, watch = toy.watch(run_dir, nn.parallel.DistributedDataParallel(toy.Regressor()))
    with watch:
        for batch in watch.batches(toy.batches(4)):
            if watch.clock.step == 2 and dist.get_rank() == 0:
                with watch.evaluating():
                    watch.log({"loss": 1.0})
            watch.backward(model(*batch))
            watch.step()


if __name__ == "__main__":
    scenarios = {each.__name__: each for each in (clipped, resumed, rolled_back, supported, joined)}
    for way in ("watch", "observe"):
        scenarios |= {f"{each.__name__}-{way}": partial(each, way) for each in (harmless, nan)}
    for kind in (list, Stream):
        scenarios |= {f"{kind.__name__}-{n}": partial(uneven, kind, n) for n in (1, 2)}
    serve({"alone": evaluates_alone} if sys.argv[2:] else scenarios)
