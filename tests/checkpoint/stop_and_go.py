"""Run twice: `stop` ends runs at many steps, and `go`, a new process, finishes each of them."""

import os
import signal
import sys
from dataclasses import replace
from functools import partial

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.support.callbacks import Due
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job
from tests.support.toy import digest

BASE = Job(steps=10, accumulate=2, dropout=0.3, shuffle=True, evaluate_every=3)
# An epoch is 4 steps. "3v" is a preemption in the middle of the evaluation after step 3.
EVERYWHERE = ["1", "2", "3", "4", "5", "6", "8", "9", "10", "3v"]
CASES = {
    "workers": (replace(BASE, workers=2, noisy=True), EVERYWHERE),
    "epoch_evaluation": (replace(BASE, evaluate_every=4, precision="fp16"), ["3", "4", "5", "4v"]),
    "noisy": (replace(BASE, noisy=True), ["2", "4", "5"]),
    "seeded": (replace(BASE, loader="seeded"), ["2", "4", "5"]),
    "stateful": (replace(BASE, loader="stateful"), ["2", "4", "5"]),
    "persistent": (replace(BASE, loader="persistent", workers=1), ["2", "4", "5"]),
    "ddp": (replace(BASE, parallel="ddp", workers=1, noisy=True), ["2", "3", "4", "5", "3v"]),
    "fsdp2": (replace(BASE, parallel="fsdp2"), ["2", "4", "3v"]),
}
# Hugging Face makes its own loader, which reads ahead.
NOT_IN_HUGGING_FACE = ("noisy", "seeded", "stateful")


# The further ways in share the rest with `Watch` or their trainer.
IN_WAYS = {
    "workers": ["2", "4", "5"],
    "epoch_evaluation": ["3", "4"],
    "ddp": ["2", "4", "5"],
    "fsdp2": ["5"],
}


def cases(host, ranks):
    if "deepspeed" in host:
        stops = {"zero1": ["5"], "zero2": ["2", "4"], "zero3": ["3", "4", "3v"]}
        return {name: (replace(BASE, parallel=name), at) for name, at in stops.items()}
    if "." in host:
        chosen = cases("loop", ranks)
        return {name: (chosen[name][0], at) for name, at in IN_WAYS.items() if name in chosen}
    return {
        name: case
        for name, case in CASES.items()
        if bool(case[0].parallel) == (ranks > 1)
        and not (host == "huggingface" and name in NOT_IN_HUGGING_FACE)
    }


class Interrupt(sw.Callback):
    """Signals its own process, on the last rank only."""

    at: str

    def on_batch_start(self, run, batch):
        if (
            run.rank == run.world_size - 1
            and self.at == f"{run.step}{'v' * (run.stage != 'train')}"
        ):
            os.kill(os.getpid(), signal.SIGTERM)


def train(host, job, at, run_dir):
    due = Due("1ep")
    callbacks = [Interrupt(at), sw.Preemption(), sw.CheckpointSaver(save_interval=100), due]
    try:
        model = host.run(job, run_dir, callbacks=callbacks).model
    except SystemExit as exit_:
        return exit_.code
    return {"weights": digest(model), "due": due.steps}


if __name__ == "__main__":
    _, _, host_name, phase = sys.argv
    scenarios = {}
    for name, (job, stops) in cases(host_name, int(os.environ["WORLD_SIZE"])).items():
        job = replace(job, seed=1 if phase == "stop" else 2)
        for at in ["unbroken", *stops]:
            scenarios[f"{name}-{at}"] = partial(
                train, HOSTS[host_name], job, at if phase == "stop" else ""
            )
    serve(scenarios)
