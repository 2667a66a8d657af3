"""Scenarios on two ranks that every trainer must pass."""

import contextlib
import sys
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import stepwatch as sw
from tests.guards import ranks as guards
from tests.hosts.ranks.launch import serve
from tests.monitors import ranks as monitors
from tests.support.callbacks import Ask, Due, Heard, Trace
from tests.support.faults import EditsGradients
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job
from tests.support.toy import digest


@contextlib.contextmanager
def collectives_per_step():
    """From gloo's own counters, so that no kind of collective can slip past."""
    totals = []

    def note(*_):
        groups = dist.distributed_c10d._world.pg_map
        totals.append(sum(group._get_sequence_number_for_group() for group in groups))

    counts = []
    with register_optimizer_step_post_hook(note):
        yield counts
    counts += torch.tensor(totals).diff().tolist()


class Chatty(sw.Callback):
    """Ranks log different values, and different keys from different steps on."""

    def on_step_end(self, run):
        run.log({"mean": torch.tensor(run.rank + 1.0), f"only/{run.rank}": run.step})
        run.log({"sum": run.rank + 1}, reduce="sum")
        run.log({"max": -run.rank - 1}, reduce="max")
        if run.rank == 1 and run.step >= 9:
            run.log({f"new/{run.step}": 5})


def parity(host, parallel, run_dir):
    host.run(Job(accumulate=2, parallel=parallel), run_dir, callbacks=[sw.GradMonitor(True)])


def cost(host, parallel, run_dir):
    job, heard = Job(steps=22, accumulate=2, dropout=0.2, parallel=parallel), Heard()
    with collectives_per_step() as bare:
        bare_model = host.run(job, run_dir, attach=False).model
    callbacks = [sw.GradMonitor(True), sw.GradMonitor(), Chatty(), heard]
    callbacks += [sw.SpikeGuard(), sw.Rollback(1), sw.HangWatchdog(), sw.StragglerDetector()]
    with collectives_per_step() as watched:
        model = host.run(job, run_dir, callbacks=callbacks, sinks=None).model
    added = [ours - theirs for ours, theirs in zip(watched, bare, strict=True)]
    return {"same": digest(model) == digest(bare_model), "added": added, "heard": heard.rows}


def edits(host, parallel, run_dir):
    edit = EditsGradients("on_before_update")
    host.run(Job(steps=3, clip=50.0, parallel=parallel), run_dir, callbacks=[edit])
    return edit.applied


def commits(host, parallel, run_dir):
    class Committed(sw.Callback):
        def on_step_end(self, run):
            if run.step > 2 and not heard:
                time.sleep(0.1)

        def on_checkpoint(self, run, checkpoint):
            heard.append([run.step, *checkpoint, len(run.ranks.gather(run.rank))])

    heard = []
    callbacks = [sw.CheckpointSaver(save_interval=1000), Ask("save", 2), Committed()]
    host.run(Job(steps=60, parallel=parallel), run_dir, callbacks=callbacks)
    return heard


def requests(host, parallel, run_dir):
    class Weights(sw.Callback):
        def on_step_end(self, run):
            digests.append(digest(run.model))

    trace, digests = Trace(), []
    asks = [
        Ask("skip", 2, "on_batch_start", rank=1),
        Ask("skip", 3, "on_step_end", rank=0),
        Ask("rollback", 3, rank=1),
        Ask("stop", 5, "on_step_end", rank=1),
        Ask("save", 5, rank=1),
    ]
    host.run(
        Job(steps=20, accumulate=2, parallel=parallel), run_dir, callbacks=[*asks, Weights(), trace]
    )
    unchanged = [
        step for step in range(2, len(digests) + 1) if digests[step - 1] == digests[step - 2]
    ]
    steps = {name: trace.steps(name) for name in ("rollback", "save")}
    return {"unchanged": unchanged, "last": len(digests), **steps}


def evaluation(host, run_dir):
    class StopOnRankOne(sw.Callback):
        def on_metrics(self, run, step, metrics):
            if run.rank == 1 and step == 4 and "eval/loss" in metrics:
                run.request_stop()

    heard = Heard()
    host.run(Job(evaluate_every=2, parallel="ddp"), run_dir, callbacks=[StopOnRankOne(), heard])
    return heard.rows


def wall_clock(host, run_dir):
    """A step takes 10 s by rank 0's clock and 17 s by rank 1's."""
    now = [0.0]

    class Collective(Due):
        def on_gradients(self, run):
            now[0] += (10, 17)[run.rank] / len(dues)

        def on_step_end(self, run):
            super().on_step_end(run)
            if run.due(self.when):
                dist.barrier()

    dues = [Collective("25s"), Collective(sw.Elapsed("25s"))]
    ranked = Due(sw.GlobalRank(1) & sw.LocalRank(1) & 4)
    with mock.patch.object(time, "perf_counter", lambda: now[0]):
        host.run(Job(steps=8, parallel="ddp"), run_dir, callbacks=[*dues, ranked])
    return [due.steps for due in [*dues, ranked]]


if __name__ == "__main__":
    chosen = HOSTS[sys.argv[2]]
    scenarios = {
        f"{scenario.__name__}-{parallel}": partial(scenario, chosen, parallel)
        for scenario in (parity, cost, requests, edits, commits)
        for parallel in ("ddp", "fsdp2")
    }
    scenarios |= guards.scenarios(chosen) | monitors.scenarios(chosen)
    serve(scenarios | {each.__name__: partial(each, chosen) for each in (evaluation, wall_clock)})
