"""Jobs that hang or only seem to, on one rank or two."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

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


def through_batches(run_dir):
    """One rank's evaluation takes longer than the limit for a batch, and the other waits in it."""
    watchdog = sw.HangWatchdog(LIMIT_S, "warn", evaluation_timeout=LIMIT_S)
    model, watch = toy.watch(run_dir, callbacks=[watchdog])
    with watch:
        watch.backward(model(*toy.batches(1)[0]))
        watch.step()
        with watch.evaluating():
            for _ in watch.batches(range(25)):
                time.sleep(0.1 * dist.get_rank())


def learning(run_dir, stall):
    class Stall(sw.Callback):
        def on_step_start(self, run):
            if run.step == 6:
                stall()

    watchdog = sw.HangWatchdog(min_timeout=LIMIT_S)
    toy.train(run_dir, 8, callbacks=[watchdog, Stall(), sw.CheckpointSaver(save_interval=5)])
    print(watchdog.state_dict()["learned_s"])


class StuckData(torch.utils.data.Dataset):
    def __init__(self, note, kills_rank):
        self.note, self.kills_rank = note, kills_rank

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            self.note.write_text(str(os.getpid()))
            if self.kills_rank:  # Long before the watchdog's timeout.
                time.sleep(6)
                os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(120)
        return toy.batches(1)[0]


def with_a_stuck_worker(run_dir, method, killer):
    """Prints the ID of another child, which is no loader worker."""
    other = subprocess.Popen(["sleep", "120"], stdout=subprocess.DEVNULL)
    print(other.pid, flush=True)
    data = StuckData(Path(run_dir).with_name("worker"), kills_rank=killer == "another")
    loader = torch.utils.data.DataLoader(data, None, num_workers=1, multiprocessing_context=method)
    watchdog = sw.HangWatchdog(LIMIT_S if killer == "watchdog" else 20)
    model, watch = toy.watch(run_dir, callbacks=[watchdog])
    with watch:
        for batch in watch.batches(loader):
            watch.backward(model(*batch))
            watch.step()


if __name__ == "__main__":
    if "RANK" in os.environ:
        slow = partial(time.sleep, 2.5 * LIMIT_S)
        stalls = {"data": stuck_in_python, "backward": stuck_in_python}
        stalls |= {"evaluation": slow, "saving": slow}
        scenarios = {place: partial(train, place=place, stall=e) for place, e in stalls.items()}
        serve(scenarios | {"batches": through_batches})
    elif sys.argv[2:] == ["slow"]:
        learning(sys.argv[1], partial(time.sleep, 5))
    elif sys.argv[2:] == ["suspended"]:
        learning(sys.argv[1], partial(signal.raise_signal, signal.SIGSTOP))
    elif sys.argv[2:3] == ["worker"]:
        with_a_stuck_worker(sys.argv[1], *sys.argv[3:])
    else:
        train(sys.argv[1], "forward", stuck_with_the_gil, "abort")
