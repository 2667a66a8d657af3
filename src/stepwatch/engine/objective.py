"""Recognizes reinforcement learning and GANs, in which a rising loss is no worse model."""

import itertools
import math
import re
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from stepwatch.api.health import Objective
from stepwatch.api.metrics import reward_key
from stepwatch.api.run import Run

_FIRST_STEPS = 64
_MIN_SIGN_CHANGES = _MIN_TURNS = 4
_MIN_ROLLOUT_CALLS = 16
_EPISODES = re.compile(r"(.*/)?(episod(e|ic)|ep)_(duration|length|len_mean|score)")
_PLAYERS = [
    re.compile(rf"(.*/)?({names})[_/]loss|(.*/)?loss[_/]({names})", re.IGNORECASE)
    for names in ("g|gen|generator", "d|disc|discriminator|critic")
]


class Clue(NamedTuple):
    objective: Objective
    reason: str


def clue_in_keys(keys: Collection[str]) -> Clue | None:
    if key := reward_key(keys) or next(filter(_EPISODES.fullmatch, keys), None):
        return Clue("reinforcement", f"the run logs {key}")
    found = [next(filter(pattern.fullmatch, keys), None) for pattern in _PLAYERS]
    return Clue("adversarial", f"the run logs {found[0]} and {found[1]}") if all(found) else None


class FirstLosses:
    """Looks for a policy gradient, whose loss is centred on 0 while its gradient is not."""

    def __init__(self) -> None:
        self._losses: list[float] = []

    def observe(self, loss: float | None, norm: float | None) -> Clue | None:
        losses = self._losses
        has_signal = norm > 1e-3 if norm is not None else bool(loss)
        if loss is None or not math.isfinite(loss) or not has_signal or len(losses) >= _FIRST_STEPS:
            return None
        losses.append(loss)
        if len(losses) == 1 and norm and math.isfinite(norm) and abs(loss) < 1e-5 * min(norm, 10):
            return Clue("reinforcement", "the loss starts at 0 although it has a gradient")
        pairs = list(itertools.pairwise(losses))
        if sum(a * b < 0 for a, b in pairs) < _MIN_SIGN_CHANGES:
            return None
        # A likelihood may fall through 0, but it starts far from there.
        start, noise = statistics.median(losses[:8]), _median_size(a - b for a, b in pairs)
        is_centred = abs(start) < noise
        return Clue("reinforcement", "the loss keeps changing its sign") if is_centred else None


def _median_size(values: Iterable[float]) -> float:
    return statistics.median(map(abs, values))


_latest_step = threading.local()


class ObjectiveFinder:
    """Sets `run.health.objective`, alike on all ranks. The first clue decides for good."""

    def __init__(
        self, run: Run, named: Objective | None, saved: Any, record: Callable[[Any], None]
    ) -> None:
        self._run = run
        self._record = record
        self._first_losses = FirstLosses()
        self._keys: set[str] = set()
        self._steps = self._turns = 0
        self._trained: frozenset[str] = frozenset()
        self._calls: Counter[str] = Counter()
        self._stop_watching: Callable[[], None] | None = None
        self._is_decided = False
        self.clue: Clue | None = None
        """What stepwatch has recognized by itself, which a resume keeps."""
        self._sees_start = not run.clock.step
        if named:
            self._decide(Clue(named, "the script says so"))
        elif run.host.objective:
            self._decide(Clue(run.host.objective, f"it is a {type(run.host.trainer).__name__}"))
        elif saved:
            self._take(Clue(*saved))

    def watch_for_rollouts(self) -> None:
        """An agent acts many times without gradients before its first update."""
        host = self._run.host
        if not self._is_decided and self._sees_start and host.trainer is None and host.probe:
            self._stop_watching = host.probe.watch_calls(self._note_call)

    def step_is_measured(self) -> None:
        is_after_another = getattr(_latest_step, "owner", id(self)) != id(self)
        _latest_step.owner = id(self)
        vitals = self._run.update.vitals
        if self._is_decided or vitals is None or self._steps >= _FIRST_STEPS:
            return
        self._steps += 1
        self._turns += is_after_another or self._trains_other_weights()
        clue = self._clue_in_rollouts()
        if self._sees_start:
            clue = clue or self._first_losses.observe(vitals.loss, vitals.grad_norm)
        if self._turns >= _MIN_TURNS:
            clue = clue or Clue("adversarial", "two optimizers step in turn")
        self._take(clue)

    def metrics_arrive(self, keys: Collection[str]) -> None:
        if not (self._is_decided or self._keys.issuperset(keys)):
            self._keys.update(keys)
            self._take(clue_in_keys(sorted(self._keys)))

    def _note_call(self, name: str, has_gradients: bool) -> None:
        run = self._run
        self._calls[name] += not has_gradients and run.stage == "train" and run.model.training

    def _clue_in_rollouts(self) -> Clue | None:
        stop, self._stop_watching = self._stop_watching, None
        probe = self._run.host.probe
        if stop is None or probe is None:
            return None
        stop()
        busy = [name for name, calls in self._calls.items() if calls >= _MIN_ROLLOUT_CALLS]
        trainable = probe.weights() if busy else {}
        acts = any(weight.startswith(name) for name in busy for weight in trainable)
        # A loop that takes its batches from a loader has only evaluated.
        if self._run.step_starts_after_forward and self._run.ranks.gather(acts or None):
            return Clue("reinforcement", "the model made rollouts before its first update")
        return None

    def _trains_other_weights(self) -> bool:
        host = self._run.host
        norm = host.statistics and len(host.optimizers) > 1 and host.statistics.get("grad_norm")
        before, self._trained = self._trained, frozenset(norm.names if norm else ())
        return bool(before and self._trained) and before.isdisjoint(self._trained)

    def _take(self, clue: Clue | None) -> None:
        if clue:
            self.clue = clue
            self._decide(clue)

    def _decide(self, clue: Clue) -> None:
        self._is_decided = True
        self._run.health.objective, self._run.health.objective_reason = clue
        self._record({"objective": list(clue)})
