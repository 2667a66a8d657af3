"""Kinds of state that no checkpoint holds. Each takes a model and a job, and hides one in them."""

import collections
import copy
import itertools
import random

import numpy as np
import torch

from tests.support.hosts.job import VOCABULARY, dataset

KINDS = {}
"""By name: the function, and what a repeated step shows first."""


def shows_in(what):
    def register(function):
        KINDS[function.__name__] = function, what
        return function

    return register


def change_hidden(model, change):
    model.up.register_forward_hook(lambda _module, _inputs, hidden: change(hidden))


@shows_in("loss")
def annealing_counter(model, job):
    calls = itertools.count()
    change_hidden(model, lambda hidden: hidden / (1 + 0.01 * next(calls)))


@shows_in("loss")
def numpy_generator(model, job):
    generator = np.random.default_rng(0)
    change_hidden(model, lambda hidden: hidden + generator.normal(scale=0.1))


@shows_in("loss")
def torch_generator(model, job):
    generator = torch.Generator().manual_seed(0)
    change_hidden(model, lambda hidden: hidden + torch.rand(hidden.shape, generator=generator))


@shows_in("loss")
def running_mean_that_is_no_buffer(model, job):
    center = torch.zeros(16)
    change_hidden(model, lambda hidden: hidden - center.lerp_(hidden.detach().mean((0, 1)), 0.1))


@shows_in("loss")
def queue_of_negatives(model, job):
    queue = collections.deque(maxlen=3)

    def contrast(hidden):
        queue.append(hidden.detach().mean())
        return hidden - sum(queue)

    change_hidden(model, contrast)


@shows_in("loss")
def teacher(model, job):
    average = copy.deepcopy(model.up).requires_grad_(False)

    def distil(module, inputs, hidden):
        average.weight.lerp_(module.weight.detach(), 0.1)
        return hidden + average(*inputs)

    model.up.register_forward_hook(distil)


@shows_in("loss")
def dropout_schedule(model, job):
    model.drop.register_forward_pre_hook(lambda drop, _: setattr(drop, "p", drop.p + 0.05))


@shows_in("grad_norm")
def error_feedback(model, job):
    error = torch.zeros_like(model.up.weight)

    def compress(grad):
        wanted = grad + error
        sent = wanted.sign() * wanted.abs().mean()
        error.copy_(wanted - sent)
        return sent

    model.up.weight.register_hook(compress)


@shows_in("loss")
def slow_weights_outside_the_optimizer(model, job):
    build, slow = job.optimizer, model.gain.detach().clone()

    def pull(*_):
        model.gain.data.copy_(slow.lerp_(model.gain.data, 0.5))

    def with_lookahead(model):
        optimizer, scheduler = build(model)
        optimizer.register_step_post_hook(pull)
        return optimizer, scheduler

    job.optimizer = with_lookahead


@shows_in("lr")
def warm_up_by_hand(model, job):
    build, steps = job.optimizer, itertools.count(1)

    def with_warm_up(model):
        optimizer, scheduler = build(model)
        model.up.register_forward_pre_hook(
            lambda *_: optimizer.param_groups[0].update(lr=0.001 * next(steps))
        )
        return optimizer, scheduler

    job.optimizer = with_warm_up


class Shifted(list):
    def __init__(self, shift):
        super().__init__(dataset())
        self._shift = shift

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {**sample, "input_ids": (sample["input_ids"] + self._shift()) % VOCABULARY}


@shows_in("batch")
def generator_in_the_data_set(model, job):
    generator = random.Random(0)
    job.train_data = lambda: Shifted(lambda: generator.randrange(VOCABULARY))


@shows_in("batch")
def curriculum(model, job):
    reads = itertools.count()
    job.train_data = lambda: Shifted(lambda: next(reads) // 8)
