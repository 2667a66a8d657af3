"""Runs several training loops in turns, so that a machine's moods fall on all alike.

A trainer cannot be paused from outside. So each loop is a greenlet, which hands over when it asks
for a batch. All train the same model, since two copies can differ by more than stepwatch costs.
"""

import random
import statistics
import threading
import time

import torch
from greenlet import getcurrent, greenlet

FLUSH = 5
"""Steps are added up by this many, so that every sum pays for one of stepwatch's flushes."""


class Batches(torch.utils.data.Dataset):
    def __init__(self, batches, length, steps_a_turn):
        self._batches, self._length, self._steps_a_turn = batches, length, steps_a_turn
        self._asked = 0

    def __len__(self):
        return self._length

    def __iter__(self):
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index):
        if self._asked % self._steps_a_turn == 0:
            getcurrent().parent.switch()
        self._asked += 1
        return self._batches[index % len(self._batches)]


def take_turns(loops, batches, *, steps, steps_a_turn=1, device="cpu", count=int, warm_up=None):
    """Each loop's seconds a step, for each stretch of turns, and those of the background threads.

    A loop is a function of its data. The first `warm_up` turns are not timed, by default a tenth.
    `count` reads a counter, of which each loop's median rise in a turn is noted.
    """
    turns_a_sum = max(1, FLUSH // steps_a_turn)
    warm_up = warm_up or max(2, steps // steps_a_turn // 10 // turns_a_sum) * turns_a_sum
    turns = warm_up + steps // steps_a_turn
    length = (turns + 2) * steps_a_turn
    running = {name: greenlet(loop) for name, loop in loops.items()}
    for each in running.values():
        each.switch(Batches(batches, length, steps_a_turn))

    seconds, order = {name: [] for name in loops}, random.Random(0)
    rises = {name: [] for name in loops}
    for turn in range(turns):
        if turn == warm_up:
            background_s = -_our_threads_s()
        for name in order.sample(list(loops), len(loops)):
            counted = count()
            started = time.perf_counter()
            running[name].switch()
            if torch.device(device).type != "cpu":
                torch.accelerator.synchronize()
            seconds[name].append((time.perf_counter() - started) / steps_a_turn)
            rises[name].append(count() - counted)
    background_s += _our_threads_s()
    for each in running.values():
        while not each.dead:
            each.switch()

    starts = range(warm_up, turns - turns_a_sum + 1, turns_a_sum)
    sums = {
        name: [statistics.fmean(values[start : start + turns_a_sum]) for start in starts]
        for name, values in seconds.items()
    }
    counts = {name: statistics.median_high(each) for name, each in rises.items()}
    return {"seconds": sums, "background_s": background_s / steps, "counts": counts}


def _our_threads_s():
    threads = [each for each in threading.enumerate() if each.name.startswith("stepwatch")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)
