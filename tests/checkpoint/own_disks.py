"""Two ranks that each have a disk of their own under the same path, and share only a bucket."""

import ctypes
import sys
from functools import partial
from unittest import mock

import fsspec
import torch.distributed as dist

import stepwatch as sw
from stepwatch.checkpoint.storage.remote import RemoteStore
from tests.hosts.ranks.launch import serve
from tests.hosts.ranks.layouts import refusal
from tests.support import toy
from tests.support.callbacks import Trace
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job

CLONE_NEWNS, MS_REC_PRIVATE = 0x20000, 0x44000
libc = ctypes.CDLL(None)


def new_disk(folder):
    folder.mkdir(exist_ok=True)
    dist.barrier()
    assert libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, None) == 0
    return folder / "run"


def stop_and_go(name, folder):
    sent, send = set(), RemoteStore.send

    def run(steps, *callbacks):
        job = Job(steps=steps, dropout=0.2, seed=1, parallel="fsdp2" if name == "loop" else "ddp")
        return toy.digest(HOSTS[name].run(job, new_disk(folder), callbacks=callbacks).model)

    def noting(store, staged, checkpoint, path):
        sent.add(path)
        send(store, staged, checkpoint, path)

    saver = partial(sw.CheckpointSaver, f"{sys.argv[3]}/{name}", save_interval=100)
    with mock.patch.object(RemoteStore, "send", noting):
        run(3, saver())
    resumed = run(5, saver(), trace := Trace())
    left = [each.name for each in folder.glob("run/.transfer*")]
    found = {"resumed": resumed, "steps": trace.steps("step_end"), "sent": [*sent], "left": left}
    return found | {"unbroken": run(5)}


def local(folder):
    return refusal(lambda: toy.train(new_disk(folder), callbacks=[sw.CheckpointSaver()]))


if __name__ == "__main__":
    assert libc.unshare(CLONE_NEWNS) == libc.mount(None, b"/", None, MS_REC_PRIVATE, None) == 0
    fsspec.config.conf["s3"] = {"endpoint_url": sys.argv[2]}
    serve({name: partial(stop_and_go, name) for name in HOSTS} | {"local": local})
