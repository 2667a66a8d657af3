"""Faults that can be injected in any host, and ways to see what they did."""

import copy
import math
import time

import torch

import stepwatch as sw
from tests.support.hosts.job import Job, dataset
from tests.support.toy import norm64


class SteadyJob(Job):
    """Its loss falls slowly enough to stay far from zero."""

    def optimizer(self, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=self.fused)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


class BadLoss(sw.Callback):
    """Multiplies the loss of these steps' first micro-batches, on one rank."""

    critical = True

    steps: list[int]
    factor: float = math.nan
    rank: int = 0

    def on_loss(self, run, loss):
        is_due = run.step in self.steps and run.rank == self.rank and run.due(1)
        return loss * self.factor if is_due else None


class BadGradient(sw.Callback):
    critical = True

    steps: list[int]
    parameter: str = "up.bias"
    rank: int = 0

    def on_gradients(self, run):
        if run.step in self.steps and run.rank == self.rank:
            grad = run.model.get_parameter(self.parameter).grad
            getattr(grad, "_local_tensor", grad)[0] = math.inf


class BadWeights(sw.Callback):
    """Wrecks the weights in these steps' updates, as a learning rate accident does."""

    critical = True

    steps: list[int]
    factor: float = -6.0

    @torch.no_grad()
    def on_after_update(self, run):
        if run.step in self.steps:
            for parameter in run.model.parameters():
                parameter.mul_(self.factor)
            if "deepspeed" in run.host.packages:  # The next update copies these into the model.
                for master in list(run.optimizers[0].state):
                    master.mul_(self.factor)


class FlipsBit(sw.Callback):
    """Corrupts one value of `up`'s output, or of its gradient, in some attempts at a step."""

    critical = True

    step: int
    bit: int = 12
    attempts: tuple[int, ...] = (1,)
    in_gradient: bool = False
    rank: int = 0

    def on_start(self, run):
        def flip(tensor):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensor.data.view(-1).view(torch.int32)[run.update.attempt] ^= 1 << self.bit
            return tensor

        def after_forward(module, inputs, output):
            is_due = (run.step, run.rank) == (self.step, self.rank)
            is_due &= run.update.attempt in self.attempts
            if is_due and self.in_gradient:
                output.register_hook(flip)
            return flip(output) if is_due and not self.in_gradient else None

        run.model.up.register_forward_hook(after_forward)


class Slow(sw.Callback):
    seconds: float
    rank: int

    def on_batch_start(self, run, batch):
        time.sleep(self.seconds * (run.rank == self.rank))


def with_nan(index):
    """Return the job's data, in which one sample makes the loss NaN."""
    data = [{**each, "attention_mask": each["attention_mask"].float()} for each in dataset()]
    data[index]["attention_mask"][0] = math.nan
    return data


def state_of(run):
    def flat(value):
        return getattr(value, "_local_tensor", value).detach().flatten().tolist()

    optimizer = [v for each in run.optimizers[0].state.values() for v in each.values()]
    return [flat(each) for each in [*run.model.parameters(), *run.model.buffers(), *optimizer]]


class States(sw.Callback):
    """Weights, buffers and optimizer state after each step, and after each rollback."""

    def __post_init__(self):
        self.after, self.restored = {}, {}

    def on_step_end(self, run):
        self.after[run.step] = copy.deepcopy(state_of(run))

    def on_rollback(self, run):
        self.restored[run.step] = copy.deepcopy(state_of(run))

    @property
    def unchanged(self):
        return [step for step, state in self.after.items() if state == self.after.get(step - 1)]


def incidents(run_dir, kind=None):
    return [each for each in sw.read_incidents(run_dir) if kind in (None, each["kind"])]


def outline(run_dir):
    return [(each["step"], each["kind"], each["action"]) for each in incidents(run_dir)]


class EditsGradients(sw.Callback):
    """Multiplies the gradients in one hook, and notes the norm that the optimizer then gets."""

    critical = True

    hook: str
    factor: float = 1000.0

    def __post_init__(self):
        self.applied = []

    def on_gradients(self, run):
        self._edit(run, "on_gradients")

    def on_phase(self, run, phase):
        if phase == "optimizer":
            self._edit(run, "on_phase")

    def on_before_update(self, run):
        self._edit(run, "on_before_update")

    def on_before_optimizer(self, run):
        self._edit(run, "on_before_optimizer")

    def on_start(self, run):
        self._handle = run.optimizers[0].register_step_post_hook(lambda *_: self._measure(run))

    def on_close(self, run):
        self._handle.remove()

    def _edit(self, run, hook):
        for parameter in run.model.parameters() if hook == self.hook else ():
            # Through `.data`, which no version counter sees.
            getattr(parameter.grad, "_local_tensor", parameter.grad).data.mul_(self.factor)

    def _measure(self, run):
        grads = [each.grad for each in run.model.parameters()]
        self.applied.append(norm64(getattr(g, "full_tensor", g.clone)() for g in grads))
