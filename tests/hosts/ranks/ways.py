"""Scenarios on two ranks for the further ways in."""

import sys
from functools import partial

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.support.faults import BadLoss, BadWeights, SteadyJob
from tests.support.hosts import WAYS
from tests.support.hosts.job import Job
from tests.support.toy import digest


def layouts(way):
    if way == "accelerate.watched":
        return "ddp", "fsdp2", "fsdp2, each batch"
    return ("zero1", "zero2", "zero3") if "deepspeed" in way else ("ddp", "fsdp2")


class Digests(sw.Callback):
    """Of this rank's weights and optimizer state."""

    def __post_init__(self):
        self.after, self.restored = {}, {}

    def on_step_end(self, run):
        self.after[run.step] = self._digests(run)

    def on_rollback(self, run):
        self.restored[run.step] = self._digests(run)

    def _digests(self, run):
        states = run.optimizers[0].state.values()
        held = [value for each in states for value in each.values()]
        return [digest(run.model), digest(held)]


def parity(host, parallel, run_dir):
    host.run(Job(accumulate=2, parallel=parallel), run_dir, callbacks=[sw.GradMonitor(True)])


def harmless(host, parallel, precision, run_dir):
    job = Job(steps=9, accumulate=2, dropout=0.2, parallel=parallel, precision=precision, seed=1)
    bare = digest(host.run(job, run_dir, attach=False).model)
    callbacks = [sw.GradMonitor(True), sw.SpikeGuard(), sw.Rollback(2), sw.HangWatchdog()]
    return digest(host.run(job, run_dir, callbacks=callbacks).model) == bare


def faults(host, parallel, run_dir):
    seen = Digests()
    faults = [BadLoss([3], rank=1), BadLoss([42], 100, rank=1), BadWeights([47])]
    callbacks = [*faults, sw.SpikeGuard(), sw.Rollback(every=20), seen]
    host.run(SteadyJob(steps=60, accumulate=2, parallel=parallel), run_dir, callbacks=callbacks)
    after = seen.after
    unchanged = [step for step in after if after[step] == after.get(step - 1)]
    return {"unchanged": unchanged[:2], "is_restored": list(seen.restored.values()) == [after[20]]}


if __name__ == "__main__":
    way, scenarios = sys.argv[2], {}
    for parallel in layouts(way):
        for each in (parity, faults):
            scenarios[f"{each.__name__}-{parallel}"] = partial(each, WAYS[way], parallel)
        for precision in ("32", "bf16"):
            scenarios[f"harmless-{parallel}-{precision}"] = partial(
                harmless, WAYS[way], parallel, precision
            )
    serve(scenarios)
