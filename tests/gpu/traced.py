"""A job to start under nsys: `HOST RUN_DIR MODE`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

import stepwatch as sw
from tests.gpu.helpers import At
from tests.support.hosts.job import Job


def launch_ranks(run_dir):
    """Lightning starts rank 1 itself, and must end rank 0 when that one dies."""
    from tests.support.hosts import lightning

    job = Job(steps=10_000)
    trainer = lightning.trainer_for(job, "root", devices=2, strategy="ddp")
    die = At(5, lambda run: os._exit(3) if run.rank else time.sleep(60))
    nsys = sw.Nsys([0], schedule=sw.Fixed(1, 2), trace="nvtx")
    sw.attach(trainer, run_dir=run_dir, callbacks=[sw.Nvtx(), nsys, die], sinks=[])
    trainer.fit(lightning.model_for(job))


def main(host, run_dir, mode):
    with Path("starts").open("a") as file:
        print(json.dumps([os.getpid(), sys.flags.dont_write_bytecode, __spec__.name]), file=file)
    job = Job(steps=9, accumulate=2, evaluate_every=4)
    windows = sw.Fixed(2, 2) | 7
    callbacks = [sw.Nvtx(), sw.CheckpointSaver(save_interval=3)]
    if mode == "ranks":
        dist.init_process_group("gloo")
        job.parallel = "ddp"
        callbacks.append(sw.Nsys([1], schedule=sw.Fixed(2, 2), compress=False, trace="nvtx"))
    elif mode == "launches":
        launch_ranks(run_dir)
        return
    elif mode == "preempted":
        callbacks += [sw.Nsys(schedule=sw.Fixed(2, 5), trace="nvtx"), sw.Preemption()]
        callbacks.append(At(4, lambda _: os.kill(os.getpid(), signal.SIGUSR1)))
    else:
        callbacks += [sw.Nsys(None, "copies", windows, trace="nvtx"), At(7, lambda _: 1 / 0)]
    __import__(f"tests.support.hosts.{host}", fromlist=["run"]).run(
        job, run_dir, callbacks=callbacks
    )
    if mode == "ranks":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
