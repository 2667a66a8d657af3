"""Jobs that hang or only seem to, on one rank or two."""

import ctypes
import os
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

import stepwatch as sw
from tests.hosts.ranks.launch import serve
from tests.support import toy

LIMIT_S = 1.0


def stuck_in_python():
    time.sleep(6)


def stuck_with_the_gil():
    until = time.monotonic() + 8
    while time.monotonic() < until:  # The signal that asks for the stacks ends one call.
        ctypes.PyDLL(None).sleep(8)


def train(run_dir, place, stall, action="warn", rank=1):
    def at(here):
        if (here, watch.clock.step) == (place, 3) and int(os.environ.get("RANK", rank)) == rank:
            stall()

    def loader():
        for batch in toy.batches(6):
            at("data")
            yield batch

    model = toy.Regressor()
    model.net[-1].bias.register_hook(lambda _: at("backward"))
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    _, watch = toy.watch(run_dir, wrapped, callbacks=[sw.HangWatchdog(LIMIT_S, action)])
    with watch:
        for batch in watch.batches(loader()):
            at("forward")
            watch.backward(wrapped(*batch))
            watch.step()
            with watch.evaluating():
                at("evaluation")
            with watch.saving():
                at("saving")  # The other rank goes on, and waits in the next step.


if __name__ == "__main__":
    if "RANK" in os.environ:
        slow = partial(time.sleep, 2.5 * LIMIT_S)
        stalls = {"data": stuck_in_python, "backward": stuck_in_python}
        stalls |= {"evaluation": slow, "saving": slow}
        serve({place: partial(train, place=place, stall=stall) for place, stall in stalls.items()})
    else:
        train(sys.argv[1], "forward", stuck_with_the_gil, "abort")
