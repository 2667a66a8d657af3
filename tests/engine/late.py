"""A job with faults in its data, run with the results on time and a step late."""

import math

import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from tests.support import toy, waits
from tests.support.hosts.job import Job, dataset

STEPS, NAN_AT, STREAK_AT, SPIKE_AT = 150, 80, 95, 135
USUAL = [*range(68, 75), 112, 116, 117, 121]
"""Steps with no look by `HealthCheck`, no trouble in sight and no logging by the trainer."""


class LongJob(Job):
    def train_data(self):
        return dataset(8 * 200)

    def optimizer(self, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=self.fused)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def faulty(host, accumulate):
    """No callback makes the faults, since that would make every step wait."""
    model, calls = host.Model(), 0
    model.norm = nn.BatchNorm1d(6, affine=False)

    def spoil(module, args, hidden):
        nonlocal calls
        step, calls = calls // accumulate + 1, calls + 1
        is_ours = not dist.is_initialized() or dist.get_rank() == 1
        if is_ours and step in (NAN_AT, STREAK_AT, STREAK_AT + 1):
            hidden = hidden * torch.tensor([1, math.nan, *[1] * 8])[: len(hidden), None, None]
        hidden = model.norm(hidden)
        return hidden + 500 * (hidden - hidden.detach()) * (step == SPIKE_AT)

    model.down.register_forward_hook(spoil)
    return model


def outcome(host, run_dir, *, is_late=True, callbacks=(), **job):
    job = LongJob(**{"steps": STEPS, "fused": True, "accumulate": 2, "log_every": 25, **job})
    model = faulty(host, job.accumulate)
    callbacks = [sw.GradMonitor(True), *callbacks]
    with waits.running_ahead(is_late), waits.counted() as counter:
        host.run(job, run_dir, model=model, callbacks=callbacks)
    if dist.is_initialized():
        dist.barrier()
    measured = ("time", "speed/", "memory/", "stepwatch/", "train_", "total_flos")
    rows = sw.read_metrics(run_dir)
    return {
        "weights": toy.digest([*model.parameters(), *model.buffers()]),
        "rows": [
            repr(sorted((k, v) for k, v in r.items() if not k.startswith(measured))) for r in rows
        ],
        "incidents": [{**each, "time": 0} for each in sw.read_incidents(run_dir)],
        "checks": toy.manifest(run_dir)["starts"][-1]["checks"],
        "waits": [counter.for_own_work(step) for step in USUAL],
    }


def both_ways(host, run_dir, **job):
    return [
        outcome(host, run_dir / str(is_late), is_late=is_late, **job) for is_late in (False, True)
    ]


def assert_same(on_time, late):
    assert (on_time["waits"], late["waits"]) == ([1] * len(USUAL), [0] * len(USUAL))
    found = [(each["step"], each["kind"]) for each in on_time["incidents"]]
    assert found == [(NAN_AT, "nonfinite"), (STREAK_AT, "nonfinite"), (SPIKE_AT, "spike")]
    for part in ("weights", "rows", "checks"):
        assert late[part] == on_time[part]
    assert list(map(repr, late["incidents"])) == list(map(repr, on_time["incidents"]))
