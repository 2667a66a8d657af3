"""The checks on whether gradients arrive, and are cleared."""

import sys
from collections.abc import Callable, Collection

from stepwatch.api.probe import Probe
from stepwatch.api.run import Run
from stepwatch.health.check import (
    FIRST_STEPS,
    MAX_LISTED,
    PASSED,
    Check,
    fault,
    is_rare_look,
    unchecked,
)
from stepwatch.utils.messages import counted, some

_JUDGED_AFTER, _FINAL_AFTER = 32, 8
_STALE_STEPS = 8


def gradient_norms(run: Run) -> dict[str, float]:
    norm, arrays = run.statistic("grad_norm"), run.host.arrays
    values = arrays.fetch([arrays.hold(norm.values)])() if norm else []
    return dict(zip(norm.names if norm else (), values, strict=True))


def learning_rates(run: Run) -> list[float | None]:
    rates = run.host.learning_rates.current() if run.host.learning_rates else ()
    return [None if each is None else float(each) for each in rates]


class NoGradient(Check):
    """Finds optimized parameters whose gradient is always missing or exactly 0."""

    name = "no_gradient"
    is_per_optimizer = True

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._waiting: list[str] | None = None
        self._reached: set[str] = set()
        self._zero: set[str] = set()
        self._intermittent: set[str] = set()
        self._called: set[str] = set()
        self._stop_watching: Callable[[], None] | None = None
        self._steps = 0

    def why_impossible(self) -> str | None:
        return self.run.host.lacks.get("statistics")

    def measure(self, count: int) -> None:
        if self._waiting and count <= FIRST_STEPS:
            self._sample()

    def look(self, count: int) -> None:
        if count == 1 or (count > FIRST_STEPS and (self._waiting or is_rare_look(count))):
            weights = self.probe.weights().items()
            groups = self.run.update.groups or range(sys.maxsize)
            optimized = [
                k for k, each in weights if each.group is not None and each.group in groups
            ]
            self._waiting = [name for name in optimized if name not in self._reached]
            if self._waiting:
                self._sample()
        if count == _FINAL_AFTER // 2 and self._waiting:
            self._stop_watching = self.probe.watch_calls(self._note_call, self._alternatives())
        elif self._stop_watching and count >= _JUDGED_AFTER:
            self._stop_watching()
            self._stop_watching = None
        self._judge(_JUDGED_AFTER)

    def finish(self, count: int) -> None:
        self._judge(_FINAL_AFTER)

    def _note_call(self, name: str, has_gradients: bool) -> None:
        if self.run.stage == "train":
            self._called.add(name)

    def _sample(self) -> None:
        run, norms = self.run, gradient_norms(self.run)
        self._intermittent |= self._reached - norms.keys()
        self._zero |= norms.keys()
        self._reached.update(name for name, norm in norms.items() if norm != 0)
        self._waiting = [name for name in self._waiting or () if name not in self._reached]
        # A zero-initialized adapter blocks gradients until it has been updated. And with no
        # reward or no label, a step has no gradient at all.
        has_signal = any(norms.values()) or (run.health.objective == "supervised" and run.loss)
        self._steps += bool(has_signal) and any(each != 0 for each in learning_rates(run))

    def _alternatives(self) -> dict[str, str]:
        """Map each wholly unreached member of a list of modules to that list, as for experts."""
        modules, found = self.probe.modules(), {}
        reached = {prefix for name in self._reached for prefix in _prefixes(name)}
        for name in self._waiting or ():
            member = next((each for each in _prefixes(name) if each not in reached), "")
            owner = member.rpartition(".")[0]
            is_list = owner in modules and modules[owner].holds_a_list
            if member and self._reached and (is_list or "expert" in member.lower()):
                found[member] = owner
        return found

    def _judge(self, enough_steps: int) -> None:
        waiting = self._waiting
        if waiting is None:
            return
        if waiting and self._steps < enough_steps:
            if self.outcome.state == "passed":  # A parameter has been unfrozen.
                self._steps = 0
            return
        excused = self._excused(waiting) if waiting else set()
        names = [name for name in waiting if name not in excused]
        if not names:
            self.outcome = PASSED
            return
        is_zero = self._zero.issuperset(names)
        cause = (
            "Usually their output is multiplied by 0 or goes through a dead ReLU, or both factors "
            "of an adapter start at 0. Check their initialization"
            if is_zero
            else "Usually a `.detach()` or `no_grad()` cuts them off, they are never called, or an "
            "activation checkpoint lacks `use_reentrant=False`. Reconnect them to the loss"
        )
        self.outcome = fault(
            f"{counted(len(names), 'trainable parameter')} never got a gradient"
            f"{' other than 0' * is_zero}: {some(names)}. {cause}, or freeze them with "
            "`requires_grad_(False)`.",
            parameters=names[:MAX_LISTED],
            count=len(names),
            share=len(names) / (len(names) + len(self._reached)),
        )

    def _excused(self, waiting: Collection[str]) -> set[str]:
        """An expert that was not chosen is no fault. A layer that ran without a gradient is."""
        routed = {prefix for name in self._intermittent for prefix in ("", *_prefixes(name))}
        members = {
            member
            for member, owner in self._alternatives().items()
            if member not in self._called or owner in routed
        }
        # An expert that is called with no token gets a gradient of 0.
        anywhere = self._alternatives().keys()
        # A bias cancels out of a difference of two outputs, as in a ranking loss.
        return {
            name
            for name in waiting
            if not (anywhere if name in self._zero else members).isdisjoint(_prefixes(name))
            or (name in self._zero and f"{name.removesuffix('bias')}weight" in self._reached)
        }


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


class StaleGradients(Check):
    """Finds a loop in which every backward pass adds to the gradients of earlier steps."""

    name = "stale_gradients"

    def __init__(self, run: Run, probe: Probe) -> None:
        super().__init__(run, probe)
        self._was_cleared: Callable[[], bool | None] | None = None
        self._stale_steps = 0

    def step_starts(self, count: int) -> None:
        watched, self._was_cleared = self._was_cleared, None
        if watched:
            self._judge(watched())
        is_due = count <= 2 + _STALE_STEPS or count % FIRST_STEPS == 0
        if is_due and count > 1 and self.outcome.state != "passed":
            self._was_cleared = self.probe.watch_clearing()

    def _judge(self, was_cleared: bool | None) -> None:
        self._stale_steps += was_cleared is False
        if was_cleared:
            self.outcome = PASSED
        elif self._stale_steps >= _STALE_STEPS:
            self.outcome = fault(
                f"The gradients were not cleared in any of {self._stale_steps} steps, so each "
                "update also applies all earlier gradients. Call `optimizer.zero_grad()` after "
                "every `optimizer.step()`.",
                checked_steps=self._stale_steps,
            )
        elif was_cleared is None and not self._stale_steps:
            self.outcome = unchecked("stepwatch does not see this trainer's backward passes")
