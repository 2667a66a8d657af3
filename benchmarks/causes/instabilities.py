"""Lets three instabilities arise in a small transformer, and follows the advice for each.

Exits non-zero unless each is named, and the advice gives a healthy run with a lower loss.
"""

import argparse
import contextlib
import functools
import logging
import math
import re
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import stepwatch as sw
from benchmarks.causes.faults import warm_up
from benchmarks.causes.parts import Transformer
from benchmarks.health.trainers import Case, loop
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge


def lower_peak(case, advice):
    return replace(case, lr=float(re.search(r"below ([\d.e-]+)\.$", advice)[1]))


def add_warm_up(case, advice):
    return replace(case, schedule=warm_up(300))


def add_qk_norm(case, advice):
    return replace(case, model=functools.partial(case.model, qk_norm=True))


MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)
TRAINING = Case("", "loop", model=Transformer, steps=600, batch_size=32)
INSTABILITIES = {
    "Too high a rate": (
        replace(TRAINING, lr=0.6, schedule=warm_up(400)),
        "Keep the peak learning rate below",
        lower_peak,
    ),
    "No warm-up": (
        replace(TRAINING, optimizer=MOMENTUM, lr=1.3, clip_norm=None),
        "Warm the learning rate up",
        add_warm_up,
    ),
    "Growing attention logits": (
        replace(TRAINING, lr=0.1, schedule=warm_up(30)),
        "Normalize the queries and keys",
        add_qk_norm,
    ),
}


def train(case, seed):
    """Return the last 50 steps' mean loss, the verdict, and the incidents."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(sw.GuardError):
            loop(case, folder, seed)
        loss = statistics.fmean(each["train/loss"] for each in sw.read_metrics(folder)[-50:])
        return loss, judge(Glance(Path(folder))).health, sw.read_incidents(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    cured = []
    print(
        "| Instability | Seed | Named at step | Loss | With the advice | Verdict |\n"
        + "|---" * 6
        + "|"
    )
    for name, (case, expected, follow) in INSTABILITIES.items():
        for seed in parser.parse_args().seeds:
            before, _, incidents = train(case, seed)
            # A finding tells of a symptom. It counts only if no incident has a cause.
            diagnosed = [each for each in incidents if "cause" in each["evidence"]]
            first = next(iter(diagnosed or incidents), {"message": "no incident"})
            if expected not in first["message"]:
                cured.append(False)
                print(f"| {name} | {seed} | no: {first['message']} | {before:.3g} | | |")
                continue
            after, health, _ = train(follow(case, first["message"]), seed)
            cured.append((after < before or math.isnan(before)) and health == "healthy")
            print(f"| {name} | {seed} | {first['step']} | {before:.3g} | {after:.3g} | {health} |")
    return not all(cured)


if __name__ == "__main__":
    sys.exit(main())
