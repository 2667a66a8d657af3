"""The bare loop, beside the same under `observe` and under `stepwatch run`."""

import contextlib
import tempfile
from collections import OrderedDict

import torch
from torch.nn.utils import clip_grad

import stepwatch as sw
from benchmarks.cost.loops import CLIP, contenders, is_watched, watching
from stepwatch.hosts.automatic.loops import Loops


class Apart:
    """Takes stepwatch's patches out while the other loops run. This loop pays for that."""

    def __init__(self, batches, model, optimizer):
        self._batches = batches
        self._slots = [
            (vars(torch.autograd), "backward"),
            (vars(clip_grad), "_get_total_norm"),
            (vars(clip_grad), "_clip_grads_with_norm_"),
            (vars(model), "_forward_pre_hooks"),
            (vars(optimizer), "step"),
        ]
        optimizer.step = optimizer.step
        self._others = [table[key] for table, key in self._slots]
        model._forward_pre_hooks = OrderedDict()

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        for index in range(len(self)):
            self._swap()
            batch = self._batches[index]
            self._swap()
            yield batch

    def _swap(self):
        for index, (table, key) in enumerate(self._slots):
            table[key], self._others[index] = self._others[index], table[key]


class Process:
    """What `stepwatch run` gives the code that looks for a loop."""

    is_trainers_worker = False

    def may_start(self):
        return True

    def starting(self):
        return contextlib.nullcontext({"config": None, "run_dir": tempfile.mkdtemp()})


def _loop(model, optimizer, start):
    def train(batches, monitors):
        with contextlib.ExitStack() as stack:
            own = optimizer
            if is_watched(monitors):
                batches = Apart(batches, model, optimizer)
                own = start(stack, batches, monitors)
            for batch in batches:
                model(*batch).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                own.step()
                own.zero_grad()

    return contenders(train, None)


def observe(model, optimizer, device):
    def start(stack, batches, monitors):
        stack.enter_context(sw.observe(model, optimizer, loader=batches, **watching(monitors)))
        return optimizer

    return _loop(model, optimizer, start)


def run(model, optimizer, device):
    def start(stack, batches, monitors):
        stack.callback(Loops(Process()).close)
        own = type(optimizer)(model.parameters(), fused=True)  # It must see one being built.
        own.state = optimizer.state
        return own

    return _loop(model, optimizer, start)
