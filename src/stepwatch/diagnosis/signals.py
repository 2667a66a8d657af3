"""The closer look: activations, attention logits, output logits, and update against weight.

A look takes one step. It comes rarely in a sound run, to learn this model's usual values, and on
a few steps in a row once the run is in doubt. Only rank 0 looks, so there is no collective.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stepwatch.api.inspection import Activations
from stepwatch.api.optimization import Statistic
from stepwatch.api.run import Run

_ROUTINE = (2, 32, 128, 512)
_ROUTINE_EVERY = 1024
_LOOKS_IN_A_ROW, _STEPS_PER_LOOK = 3, 128
_MOST_SAVED_UP = 12
_MOST_MATRICES = 64

# A signal counts if it is above its floor and has grown by its factor. Kimi K2 clips attention
# logits at 100.
_LIMITS = {"attention_logit": (100.0, 10.0), "output_logit": (50.0, 5.0), "activation": (1e3, 30.0)}
_LARGE_UPDATE = 0.08
"""Of the weight, in one step. Large models take about 0.001, and toy models up to 0.04."""


class Reading(NamedTuple):
    """The largest value of one signal in one step. It was first seen too high in step `since`."""

    signal: str
    step: int
    where: str
    value: float
    since: int
    usual: float | None = None
    usual_step: int | None = None

    def __str__(self) -> str:
        if self.signal == "update":
            return f"one update moved the weights by {self.value:.1%} of their size"
        name = {"attention_logit": "attention logit", "output_logit": "output logit"}
        then = f", up from {_figure(self.usual or 0)} at step {self.usual_step}"
        return (
            f"the largest {name.get(self.signal, self.signal)} was {_figure(self.value)} "
            f"in {self.where}{then * (self.usual is not None)}"
        )


def is_routine(count: int) -> bool:
    return count in _ROUTINE or count % _ROUTINE_EVERY == 0


class _Look(NamedTuple):
    step: int
    found: Activations


class Signals:
    def __init__(self, run: Run) -> None:
        self._first_step = run.clock.step
        self._first: _Look | None = None
        self._looks: deque[_Look] = deque(maxlen=16)
        self._updates: deque[Reading] = deque(maxlen=8)
        self._weights: tuple[int, Mapping[str, Any]] | None = None
        self._wanted = self._spent = 0
        self._is_attached = False
        self.why_not: str | None = None
        """Why the activations cannot be looked at."""

    @property
    def has_seen_attention(self) -> bool:
        return self._first is not None and self._first.found.attention is not None

    def ask(self, run: Run) -> None:
        """Look at the next steps, unless looks have taken their share of the run."""
        earned = (run.step - self._first_step) // _STEPS_PER_LOOK + _MOST_SAVED_UP
        self._spent = max(self._spent, earned - _MOST_SAVED_UP)
        if not self._wanted and self._spent < earned:
            self._wanted = _LOOKS_IN_A_ROW
            self._spent += _LOOKS_IN_A_ROW

    def attach(self, run: Run) -> None:
        """Call before a step's first forward pass."""
        count, probe = run.clock.step + 1 - self._first_step, run.host.activations
        is_last = run.clock.step + 1 == run.clock.total_steps and self.has_seen_attention
        is_due = self._wanted or is_routine(count) or is_last
        if self._is_attached or not is_due:
            return
        if probe is None:
            self.why_not = run.host.lacks.get("activations")
        elif probe.may_recompile():
            self.why_not = "the model or a function is compiled"
        else:
            probe.watch(self, probe.module_names())
            self._is_attached = True

    def detach(self, run: Run) -> Activations | None:
        is_attached, self._is_attached = self._is_attached, False
        return run.host.activations.take(self) if is_attached and run.host.activations else None

    def read(self, run: Run) -> None:
        """Call in `on_before_update`."""
        if found := self.detach(run):
            self._looks.append(_Look(run.step, found))
            self._first = self._first or self._looks[-1]
        if self._wanted or self._weights:
            self._read_update(run)
            self._wanted = max(0, self._wanted - 1)

    def forget_since(self, step: int) -> None:
        """The weights of those steps were rolled back."""
        self._looks = deque((each for each in self._looks if each.step <= step), self._looks.maxlen)
        self._updates.clear()
        self._weights = None

    def risen(self, run: Run, since: int) -> list[Reading]:
        """Return the signals that are too high since a step, the first to have risen first."""
        if self._first is None:
            return []
        usual = _values(run, self._first.found)
        by_look: list[Reading] = []
        for look in self._looks:
            found = _values(run, look.found)
            readings = (
                _highest(signal, look.step, values, usual.get(signal, {}), self._first.step)
                for signal, values in found.items()
            )
            by_look += filter(None, readings)
        risen = []
        for signal in _LIMITS:
            own = [each for each in by_look if each.signal == signal]
            if own and own[-1].step >= min(since, self._looks[-1].step):
                worst = max(own, key=lambda each: each.value)
                risen.append(worst._replace(since=own[0].step))
        return sorted(risen, key=lambda each: each.since)

    def latest(self, run: Run, signal: str) -> Reading | None:
        """Return a signal's reading in the latest look, if it is too high."""
        if self._first is None or not self._looks:
            return None
        look = self._looks[-1]
        now, usual = (_values(run, each.found)[signal] for each in (look, self._first))
        return _highest(signal, look.step, now, usual, self._first.step)

    def large_update(self, since: int) -> Reading | None:
        own = [each for each in self._updates if each.step >= since]
        largest = max(own, key=lambda each: each.value, default=None)
        return largest if largest and largest.value >= _LARGE_UPDATE else None

    def _read_update(self, run: Run) -> None:
        """Compare a sample of each matrix with the last step's. A copy might not fit in memory."""
        probe, before, self._weights = run.host.probe, self._weights, None
        if probe is None:
            return
        matrices = [name for name, each in probe.weights().items() if each.is_matrix]
        names = matrices[:: len(matrices) // _MOST_MATRICES + 1]
        now = {name: each.values for name, each in probe.sample_weights(names).items()}
        self._weights = (run.step, now) if self._wanted else None
        if before is None or before[0] != run.step - 1:
            return
        with np.errstate(all="ignore"):
            ratios = {
                name: float(np.linalg.norm(now[name] - old) / np.linalg.norm(old))
                for name, old in before[1].items()
                if name in now and now[name].shape == old.shape
            }
        moved = {name: each for name, each in ratios.items() if 0 < each < math.inf}
        if moved:
            where = max(moved, key=moved.__getitem__)
            median = statistics.median(moved.values())
            self._updates.append(Reading("update", before[0], where, median, before[0]))


def _values(run: Run, found: Activations) -> dict[str, dict[str, float]]:
    def by_name(statistic: Statistic | None) -> dict[str, float]:
        if statistic is None:
            return {}
        values = run.host.arrays.fetch([run.host.arrays.hold(statistic.values)])()
        return dict(zip(statistic.names, values, strict=True))

    largest = by_name(found.largest)
    return {
        "attention_logit": by_name(found.attention),
        "output_logit": {found.head: largest[found.head]} if found.head in largest else {},
        "activation": largest,
    }


def _highest(
    signal: str, step: int, values: Mapping[str, float], usual: Mapping[str, float], usual_step: int
) -> Reading | None:
    floor, factor = _LIMITS[signal]
    high = {
        name: value
        for name, value in values.items()
        if name in usual and max(floor, factor * usual[name]) <= value < math.inf
    }
    if not high:
        return None
    # Later modules inherit a large activation, so name the first that comes close to the largest.
    where = next(name for name, value in high.items() if value >= max(high.values()) / 2)
    return Reading(signal, step, where, high[where], step, usual[where], usual_step)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
