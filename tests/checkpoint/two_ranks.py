"""Saves on two ranks that go wrong, and runs that change their number of ranks."""

import errno
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import stepwatch as sw
from stepwatch.checkpoint import save_job
from stepwatch.checkpoint.storage import store
from stepwatch.engine import waiting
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


def slow_disk(host, run_dir):
    """Returns what this rank has hashed, and the collectives while rank 0 was at one file."""
    hashed, rounds, measure = [], [], store.measure

    def slowly(file):
        is_first = not hashed
        hashed.append(Path(file.name).name)
        if is_first and dist.get_rank() == 0:
            before = dist.group.WORLD._get_sequence_number_for_group()
            time.sleep(2)
            rounds.append(dist.group.WORLD._get_sequence_number_for_group() - before)
        return measure(file)

    def run(steps):
        host.run(Job(steps=steps, parallel="ddp"), run_dir, callbacks=[sw.CheckpointSaver()])

    run(2)
    with (
        mock.patch.object(store, "measure", slowly),
        mock.patch.object(waiting, "ROUND_S", 0.1),
    ):
        run(3)
    return hashed, rounds


if __name__ == "__main__":
    scenarios = {"reshard": sharded, "slow disk": lambda folder: slow_disk(loop, folder)}
    for name, host in HOSTS.items():
        scenarios[f"slow-{name}"] = lambda folder, host=host: with_rank_one(
            lambda: time.sleep(0.5), host, folder
        )
        scenarios[f"failing-{name}"] = lambda folder, host=host: with_rank_one(fail, host, folder)
    serve(scenarios)
