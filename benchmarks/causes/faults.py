"""The injected faults. Each has the cause that its incidents must give."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch.nn import functional as F

import stepwatch as sw
from benchmarks.causes import parts
from benchmarks.health import parts as common
from benchmarks.health.trainers import TRAINERS, Case

AT = 70


@dataclass
class Fault:
    cause: str
    case: dict
    has_bad_sample: bool = False
    relaunch: dict | None = None
    """What changes when the run is resumed at step `AT`."""
    guards: Callable = field(default=list)

    def run(self, trainer, ranks, run_dir, seed):
        # A step has 16 samples, in two micro-batches on a single rank.
        options = {"model": parts.Transformer, "steps": 140, "callbacks": self.guards}
        options |= {"batch_size": 8, "accumulate": 2 // ranks, "quirks": {"own loader"}}
        case = Case("", trainer, ranks=ranks, **options | self.case)
        if self.relaunch is not None:
            first = replace(case, callbacks=lambda: [sw.CheckpointSaver(), StopAt()])
            TRAINERS[trainer](first, run_dir, seed)
            case = replace(case, callbacks=lambda: [sw.CheckpointSaver()], **self.relaunch)
        TRAINERS[trainer](case, run_dir, seed)


class StopAt(sw.Callback):
    def on_step_end(self, run):
        if run.step == AT:
            run.request_stop("the first launch is over")


def warm_up(steps):
    return lambda step: min(1.0, (step + 1) / steps)


def regression():
    return common.Classifier(loss=F.mse_loss)


def root_loss(outputs, labels):
    """Its gradient is NaN for a sample that is masked out by a label of zeros."""
    return ((outputs - labels).square().sum(1) * labels.any(1)).sqrt().mean()


def bad_sample(model, data, case=(), **changes):
    case = {"model": model, "data": lambda: parts.spoiled(data(), **changes), **dict(case)}
    return Fault("data", {"steps": 200, **case}, has_bad_sample=True)


def growing(name, factor):
    """Stands in for a weight that an optimizer drives up, step by step."""

    def after_step(model, step, kept):
        if AT <= step < AT + 40:
            model.get_parameter(name).data.mul_(factor)

    return {"after_step": after_step, "schedule": warm_up(10)}


def flipped_bit(where):
    def after_step(model, step, kept):
        if not kept:
            kept.append(parts.FaultyDevice(model.blocks[0].mlp[0], where, bit=30))
        if step == AT and len(kept) == 1:
            kept.append(kept[0].arm())

    return Fault(
        "hardware", {"after_step": after_step, "steps": 80}, guards=lambda: [sw.RerunGuard()]
    )


def shuffled_head(model, step, kept):
    if step == AT:
        model.head.weight.data.copy_(model.head.weight.data.roll(7, 0))


def two_groups(model):
    others = [each for name, each in model.named_parameters() if not name.startswith("head")]
    return [{"params": others}, {"params": list(model.head.parameters())}]


def stepping(*factors):
    return lambda step: warm_up(10)(step) * math.prod(f for a, b, f in factors if a <= step < b)


def rescaled_lines():
    return [{**each, "inputs": each["inputs"] * 6} for each in parts.lines()]


FAULTS = {
    "NaN in a sample": bad_sample(
        common.Classifier, lambda: common.points(1024), inputs=lambda x: x * math.nan
    ),
    "Unscaled input, with workers": bad_sample(
        regression, parts.lines, {"workers": 1}, inputs=lambda x: x * 255
    ),
    "Outlying target": bad_sample(regression, parts.lines, labels=lambda y: y.sign() * 15),
    "Garbage text": bad_sample(
        parts.Transformer,
        parts.counting,
        inputs=lambda x: torch.full_like(x, 5),
        labels=lambda y: torch.full_like(y, 99),
    ),
    "Sample with a NaN gradient": bad_sample(
        lambda: common.Classifier(loss=root_loss), parts.lines, labels=torch.zeros_like
    ),
    "Rate 300 times for 8 steps": Fault("learning_rate", {"schedule": stepping((AT, AT + 8, 300))}),
    "One group's rate 200 times": Fault(
        "learning_rate",
        {"parameters": two_groups, "schedule": [warm_up(10), stepping((AT, math.inf, 200))]},
    ),
    "Warm-up to too high a rate": Fault(
        "learning_rate", {"lr": 2.0, "schedule": lambda step: ((step + 1) / 240) ** 3, "steps": 240}
    ),
    "No warm-up": Fault("instability", {"lr": 2.0}),
    "Growing attention weights": Fault("instability", growing("blocks.0.qkv.weight", 1.15)),
    "Growing output weights": Fault("instability", growing("head.weight", 1.12)),
    "Resume with another rate": Fault("restart", {"schedule": warm_up(10)}, relaunch={"lr": 1.0}),
    "Resume with other preprocessing": Fault(
        "restart", {"model": regression, "data": parts.lines}, relaunch={"data": rescaled_lines}
    ),
    "Flipped bit in an activation": flipped_bit("activation"),
    "Flipped bit in a gradient": flipped_bit("gradient"),
    "The script damages a layer": Fault(
        "unknown", {"after_step": shuffled_head, "data": parts.counting}
    ),
}
