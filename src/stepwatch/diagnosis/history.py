"""A short record of the last steps. Adding one copies nothing and waits for no device."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from stepwatch.api.arrays import Arrays
from stepwatch.api.optimization import Statistic

_RECENT, _SPARSE_EVERY, _SPARSE = 128, 16, 64
_USUAL_STEPS, _LEAST_USUAL_STEPS = 24, 3
_JUMP_RATIO, _JUMP_BASELINE = 2.5, 4
_RISEN = 3.0


class Step(NamedTuple):
    step: int
    loss: float | None
    norm: float | None
    rates: Sequence[Any]
    """Each group's learning rate: a number, a held array or `None`."""
    norms: Statistic | None
    """Each parameter's gradient norm, still on the device."""


class Usual(NamedTuple):
    """The loss and the gradient norm of sound steps."""

    loss: float
    highest_loss: float
    norm: float
    highest_norm: float

    def has_loss_risen(self, step: Step, by: float = 0.05) -> bool:
        margin = max(self.highest_loss - self.loss, by * abs(self.loss))
        return step.loss is not None and not step.loss <= self.highest_loss + margin

    def has_norm_risen(self, step: Step) -> bool:
        limit = max(2 * self.norm, 1.25 * self.highest_norm)
        return step.norm is not None and not step.norm <= limit

    def covers(self, step: Step) -> bool:
        return not (self.has_loss_risen(step) or self.has_norm_risen(step))


class Jump(NamedTuple):
    step: int
    group: int
    before: float
    after: float


class Rise(NamedTuple):
    """A parameter's gradient norm, as a multiple of its own usual one."""

    name: str
    ratio: float
    since: int
    """The first step of its unbroken rise."""


class History:
    """The last 128 steps, and every 16th of the last thousand."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._recent: deque[Step] = deque(maxlen=_RECENT)
        self._sparse: deque[Step] = deque(maxlen=_SPARSE)

    @property
    def latest(self) -> Step | None:
        return self._recent[-1] if self._recent else None

    def add(self, step: Step) -> None:
        if len(self._recent) == _RECENT and self._recent[0].step % _SPARSE_EVERY == 0:
            self._sparse.append(self._recent[0])
        self._recent.append(step)

    def between(self, first: int, last: int) -> list[Step]:
        return [each for each in (*self._sparse, *self._recent) if first <= each.step <= last]

    def at(self, step: int) -> Step | None:
        return next(iter(self.between(step, step)), None)

    def usual(self, before: int) -> Usual | None:
        """Leave out the last two steps, so that they can be compared, and the highest tenth."""
        steps = self._finite(before - 2) or self._finite(before)
        if not steps:
            return None
        losses = sorted(each.loss or 0.0 for each in steps)
        norms = sorted(each.norm or 0.0 for each in steps)
        high = -1 - len(steps) // 10
        return Usual(statistics.median(losses), losses[high], statistics.median(norms), norms[high])

    def rates(self, step: Step) -> list[float]:
        held = [each for each in step.rates if self._arrays.is_array(each)]
        read = iter(self._arrays.fetch(held)() if held else ())
        return [next(read) if self._arrays.is_array(each) else each or 0.0 for each in step.rates]

    def largest_jump(self, first: int, last: int) -> Jump | None:
        """Find a rate far above those of the four steps before. No warm-up is that steep."""
        steps = self.between(first - _JUMP_BASELINE, last)
        rates = [self.rates(each) for each in steps]
        jumps = []
        for index in range(_JUMP_BASELINE, len(steps)):
            if steps[index].step - steps[index - _JUMP_BASELINE].step != _JUMP_BASELINE:
                continue
            for group, rate in enumerate(rates[index]):
                earlier = [
                    r[group] for r in rates[index - _JUMP_BASELINE : index] if group < len(r)
                ]
                if earlier and rate >= _JUMP_RATIO * max(earlier) > 0:
                    jumps.append(Jump(steps[index].step, group, earlier[-1], rate))
        jumps = [each for each in jumps if not self._is_harmless_restart(each)]
        return max(jumps, key=lambda each: each.after / (each.before or each.after), default=None)

    def _is_harmless_restart(self, jump: Jump) -> bool:
        """Whether the rate has returned to an earlier one, and the next steps were ordinary."""
        past = (self.rates(each)[jump.group :][:1] for each in self.between(0, jump.step - 1))
        if not any(each and 1.1 * each[0] >= jump.after for each in past):
            return False
        usual, after = self.usual(jump.step), self.between(jump.step + 1, jump.step + 4)
        return usual is not None and len(after) == 4 and all(map(usual.covers, after))

    def rises(self, onset: int, step: int) -> list[Rise]:
        """Rank the parameters by how far their gradients at `step` are above their usual norms."""
        now, sound = self.at(step), self._finite(onset)
        if now is None or now.norms is None or not sound:
            return []
        earlier = [self._norms(each) for each in sound]
        lead_up = [(each.step, self._norms(each)) for each in self.between(step - 16, step)]
        # A gradient that is 0 but for rounding, as an attention key's bias has, says nothing.
        floor = 1e-4 * statistics.median(each.norm or 0.0 for each in sound)
        rises = []
        for name, value in lead_up[-1][1].items():
            known = [each[name] for each in earlier if each.get(name)]
            usual = max(statistics.median(known) if known else 0.0, floor)
            if not usual or (len(known) < _LEAST_USUAL_STEPS and math.isfinite(value)):
                continue
            since = step
            for at, norms in reversed(lead_up):
                if norms.get(name, 0.0) <= _RISEN * usual:
                    break
                since = at
            rises.append(Rise(name, value / usual if math.isfinite(value) else math.inf, since))
        return sorted(rises, key=lambda each: -each.ratio)

    def _finite(self, before: int) -> list[Step]:
        earlier = reversed(self.between(0, before - 1))
        finite = (each for each in earlier if math.isfinite((each.loss or 0) + (each.norm or 0)))
        steps = list(islice(finite, _USUAL_STEPS))
        return steps if len(steps) >= _LEAST_USUAL_STEPS else []

    def _norms(self, step: Step) -> dict[str, float]:
        if step.norms is None:
            return {}
        values = self._arrays.fetch([self._arrays.hold(step.norms.values)])()
        return dict(zip(step.norms.names, values, strict=True))
