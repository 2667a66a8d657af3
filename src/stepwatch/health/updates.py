"""The checks on whether the weights follow their gradients."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepwatch.api import advice
from stepwatch.api.probe import Probe, Weight, WeightSample
from stepwatch.api.run import Run
from stepwatch.api.update import Update
from stepwatch.health.check import (
    LOOK_EVERY,
    MAX_LISTED,
    PASSED,
    Check,
    fault,
    is_rare_look,
    unchecked,
)
from stepwatch.health.gradients import gradient_norms, learning_rates
from stepwatch.utils.messages import counted, some

_MIN_STEPS, _FEW_PARAMETERS = 4, 16
_NEGLIGIBLE = 1e-3
_HALF_PRECISION = ("float16", "bfloat16")


class NotOptimized(Check):
    """Finds parameters that get gradients, are in no optimizer, and are not updated otherwise."""

    name = "not_optimized"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._before: dict[str, WeightSample] = {}

    def why_impossible(self) -> str | None:
        return self.run.host.lacks.get("learning_rates")

    def look(self, count: int) -> None:
        weights = self.probe.weights()
        strays = [
            name for name, each in weights.items() if each.group is None and each.has_gradient
        ]
        if not strays:
            self.outcome, self._before = PASSED, {}
            return
        before, now = self._before, self.probe.sample_weights(strays)
        self._before = {name: now[name] for name in strays if name in now}
        compared = [name for name in self._before if name in before]
        if count < 2 * _MIN_STEPS or not compared:
            return
        # Another optimizer may train them, or one that keeps master copies.
        if any(not np.array_equal(before[name].values, now[name].values) for name in compared):
            self.outcome = PASSED
            return
        foreign = self.probe.count_foreign_parameters()
        cause = (
            f"The optimizer has {counted(foreign, 'parameter')} that the model does not, so it "
            "was built for another model, or before layers were replaced. Build it last, from "
            "`model.parameters()`."
            if foreign
            else "Usually they were added or unfrozen after the optimizer was built, or a filter "
            "misses them. Pass them to `optimizer.add_param_group()`, or freeze them with "
            "`requires_grad_(False)`."
        )
        self.outcome = fault(
            f"No optimizer trains {len(strays):,} of {counted(len(weights), 'trainable parameter')}"
            f": {some(strays)}. {cause}",
            parameters=strays[:MAX_LISTED],
            count=len(strays),
            share=len(strays) / len(weights),
            foreign_parameters=foreign,
        )


class _Look(NamedTuple):
    at: int
    update: Update
    samples: dict[str, WeightSample]
    norms: dict[str, float]
    rates: list[float | None]


class _Stuck(NamedTuple):
    """The shares of a parameter's elements, and of its squared gradient, that did not move."""

    elements: float
    gradient: float


class NotUpdating(Check):
    """Compares samples of the weights between two looks, where they had a gradient."""

    name = "not_updating"
    is_per_optimizer = True

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._before: _Look | None = None
        self._highest_rate = self._first_norm = 0.0

    def why_impossible(self) -> str | None:
        return self.run.host.lacks.get("statistics")

    def weights_restored(self) -> None:
        self._before = None

    def look(self, count: int) -> None:
        before, self._before = self._before, None
        is_due = is_rare_look(count) or is_rare_look(count + LOOK_EVERY) or count == 2 * LOOK_EVERY
        if count < _MIN_STEPS or not (is_due or self.outcome.state != "passed"):
            return
        run = self.run
        norms = gradient_norms(run)
        # After a pass, a few parameters stand for all, except once in sixteen looks.
        is_thorough = self.outcome.state != "passed" or -count % (16 * LOOK_EVERY) <= LOOK_EVERY
        names = list(norms)[:: 1 if is_thorough else len(norms) // _FEW_PARAMETERS + 1]
        now = _Look(count, run.update, self.probe.sample_weights(names), norms, learning_rates(run))
        norm, rate = math.hypot(*now.norms.values()), _highest(now.rates)
        self._highest_rate = max(self._highest_rate, rate)
        if math.isfinite(norm):
            self._first_norm = self._first_norm or norm
            # A run that has converged, or whose rate has decayed, may well stand still.
            if norm > _NEGLIGIBLE * self._first_norm and rate >= self._highest_rate / 2:
                self._before = now
        if before and not before.update.skipped:
            self._judge(before, now, is_warming_up=rate > 1.01 * _highest(before.rates))

    def _judge(self, before: _Look, now: _Look, *, is_warming_up: bool) -> None:
        weights = self.probe.weights()
        stuck = {
            name: shares
            for name, weight in weights.items()
            if weight.group is not None and before.rates[weight.group : weight.group + 1] != [0]
            if name in before.samples and name in now.samples and before.norms.get(name)
            if (shares := _stuck(before.samples[name], now.samples[name]))
        }
        if not stuck:
            if self.outcome.state == "unchecked":
                self.outcome = unchecked("no weight had both a gradient and a learning rate")
            return
        size = sum(weights[name].size for name in stuck)
        squares = sum(before.norms[name] ** 2 for name in stuck)
        share = sum(each.elements * weights[name].size for name, each in stuck.items()) / size
        by_gradient = sum(each.gradient * before.norms[name] ** 2 for name, each in stuck.items())
        if share > 0.5 and by_gradient > 0.25 * squares:
            names = [name for name, each in stuck.items() if each.elements > 0.5]
            what = f"{share:.0%} of the weights that had a gradient"
        else:
            names = [
                name
                for name, each in stuck.items()
                if each.elements == 1 and weights[name].is_matrix
                if before.norms[name] ** 2 / weights[name].size > _NEGLIGIBLE * squares / size
            ]
            what = f"{counted(len(names), 'parameter')} with a gradient"
        if not names:
            self.outcome = PASSED
        elif not is_warming_up:
            steps, rate = now.at - before.at, _highest(before.rates)
            self.outcome = fault(
                f"{what} did not change in {steps} steps: {some(names)}. "
                + _cause({name: weights[name] for name in names}, rate),
                parameters=names[:MAX_LISTED],
                share=share,
                learning_rate=rate,
            )


def _highest(rates: list[float | None]) -> float:
    return max(filter(None, rates), default=0.0)


def _stuck(before: WeightSample, now: WeightSample) -> _Stuck | None:
    if before.values.shape != now.values.shape:
        return None
    gradients = np.ones_like(before.values) if before.gradients is None else before.gradients
    counts = np.isfinite(gradients) & (gradients != 0)
    if before.values.any():
        counts &= before.values != 0  # Pruning holds weights at 0.
    squares, is_same = np.square(gradients[counts]), (before.values == now.values)[counts]
    if not squares.any():
        return None
    if before.gradients is None and not is_same.all():  # The others may have had no gradient.
        return _Stuck(0.0, 0.0)
    return _Stuck(float(is_same.mean()), float(squares[is_same].sum() / squares.sum()))


def _cause(weights: Mapping[str, Weight], rate: float) -> str:
    if dtype := next((e.dtype for e in weights.values() if e.dtype in _HALF_PRECISION), None):
        return (
            f"At a learning rate of {rate:.3g}, {dtype} rounds their updates away. Keep the "
            "weights in float32 with `model.float()`, and use autocast for speed."
        )
    return (
        f"Usually the learning rate ({rate:.3g}) is too small to change them, the optimizer does "
        f"not step, or something restores them. Check {advice.LEARNING_RATE}, and what else writes "
        "to the weights."
    )
