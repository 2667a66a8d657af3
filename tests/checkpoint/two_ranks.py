"""Saves on two ranks that go wrong, and runs that change their number of ranks."""

import errno
import time
from unittest import mock

import torch.distributed as dist

import stepwatch as sw
from stepwatch.checkpoint import save_job
from tests.hosts.ranks.launch import serve
from tests.support.hosts import HOSTS, loop
from tests.support.hosts.job import Job


def with_rank_one(fault, host, run_dir):
    real = save_job.sync
    with mock.patch.multiple(
        save_job, RETRY_WAITS_S=(0,), sync=lambda path: fault() if dist.get_rank() else real(path)
    ):
        try:
            host.run(Job(steps=2, parallel="ddp"), run_dir, callbacks=[sw.CheckpointSaver()])
        except sw.CheckpointError as error:
            return str(error)
    return None


def fail():
    raise OSError(errno.EIO, "Input/output error")


def sharded(run_dir):
    loop.run(
        Job(steps=5, parallel="fsdp2"),
        run_dir,
        callbacks=[sw.GradMonitor(True), sw.CheckpointSaver()],
    )


if __name__ == "__main__":
    scenarios = {"reshard": sharded}
    for name, host in HOSTS.items():
        scenarios[f"slow-{name}"] = lambda folder, host=host: with_rank_one(
            lambda: time.sleep(0.5), host, folder
        )
        scenarios[f"failing-{name}"] = lambda folder, host=host: with_rank_one(fail, host, folder)
    serve(scenarios)
