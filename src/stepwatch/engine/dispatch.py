"""Calls the hooks that callbacks override, and isolates their failures."""

import copy
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch.api.arrays import Array
from stepwatch.api.callback import HOOKS, Callback, ResultsNeeded, by_unique_name, overrides
from stepwatch.api.run import Run
from stepwatch.utils.errors import ConfigError, describe, unknown
from stepwatch.utils.messages import warn

_BETWEEN_MEASURING_AND_CLIPPING = ("on_before_update", "on_before_optimizer", "on_phase")
_KEEPS_FAILING = 3
_NEED_THE_DECISION = ("on_attempt", "on_before_optimizer", "on_after_update")
_OF_A_STEP = (
    *("on_step_start", "on_batch_start", "on_loss", "on_batch_end", "on_gradients"),
    *("on_before_update", "on_step_end", "on_metrics", "on_row", "on_phase"),
)


@dataclass(eq=False)
class _Entry:
    """One callback, with its time and failures so far."""

    name: str
    callback: Callback
    seconds: float = 0.0
    failures: int = 0
    vouches: bool | None = None


class Dispatcher:
    """Calls each hook on all callbacks of a run, and records their time and failures."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self.current: str | None = None
        """The hook that is being called."""
        self._run = run
        self._entries = [_Entry(*each) for each in by_unique_name(callbacks).items()]
        self._table = {
            hook: [
                (entry, getattr(entry.callback, hook))
                for entry in self._entries
                if overrides(entry.callback, hook)
            ]
            for hook in HOOKS
        }
        # A snapshot must come after every other callback has updated its state for the step.
        for hook in ("on_stage_start", "on_step_end"):
            self._table[hook].sort(key=lambda each: "snapshots" in each[0].callback.get_needs())
        self.may_edit_measured_gradients = not all(
            getattr(method, "is_read_only", False)
            for hook in _BETWEEN_MEASURING_AND_CLIPPING
            for _, method in self._table[hook]
        )
        for callback in callbacks:
            _warn_of_misspelt_hooks(callback)

    def listens(self, hook: str) -> bool:
        return bool(self._table[hook])

    def call(self, hook: str, *args: Any) -> None:
        for entry, method in self._table[hook]:
            self.call_one(entry, hook, method, self._run, *args)

    def call_some(self, hook: str, chosen: Collection[object]) -> None:
        for entry, method in self._table[hook]:
            if entry in chosen:
                self.call_one(entry, hook, method, self._run)

    def results_needed(self) -> dict[object, ResultsNeeded] | None:
        """Return each callback's answer, for `call_some`. `None` if one needs the results now."""
        if any(map(self.listens, _NEED_THE_DECISION)):
            return None
        answers: dict[object, ResultsNeeded] = {}
        for entry in self._entries:
            if entry.vouches is None:
                entry.vouches = _vouches_for_its_hooks(entry.callback)
            if entry.vouches:
                answers[entry] = entry.callback.results_needed(self._run)
            elif any(each is entry for hook in _OF_A_STEP for each, _ in self._table[hook]):
                return None
        deciders = (answers.get(entry) for entry, _ in self._table["on_before_update"])
        return None if "now" in answers.values() or "never" in deciders else answers

    def call_in_rerun(self, hook: str, *args: Any) -> None:
        """Call a batch hook again, only where the loss may depend on it."""
        shaping = [entry for entry, _ in self._table["on_loss"]]
        for entry, method in self._table[hook]:
            if any(entry is each for each in shaping):
                self.call_one(entry, hook, method, self._run, *args)

    def start(self) -> None:
        """Call `on_start`. A callback that fails in it receives no other hook but `on_close`."""
        self.call("on_start")
        for hook, entries in self._table.items():
            if hook != "on_close":
                entries[:] = [each for each in entries if not each[0].failures]
        snapshots = self._run.host.snapshots
        for entry in self._entries:
            is_excluded = entry.failures or entry.callback.restore_on_rollback is False
            if snapshots and not is_excluded and overrides(entry.callback, "load_state_dict"):
                snapshots.include(_RollbackState(entry, self))

    def add_first(self, callback: Callback) -> None:
        """Add one of stepwatch's own callbacks to a run that has started."""
        entry = _Entry(type(callback).__name__, callback)
        self._entries.append(entry)
        for hook, entries in self._table.items():
            if overrides(callback, hook):
                entries.insert(0, (entry, getattr(callback, hook)))

    def replace_loss(self, loss: Array) -> Array:
        for entry, method in self._table["on_loss"]:
            replacement = self.call_one(entry, "on_loss", method, self._run, loss)
            if replacement is not None:
                loss = replacement
        return loss

    def close(self) -> None:
        """Close all callbacks in reverse order, and only then raise a critical one's error."""
        errors = []
        for entry, method in reversed(self._table["on_close"]):
            try:
                self.call_one(entry, "on_close", method, self._run)
            except Exception as error:
                errors.append(error)
        self._table = {hook: [] for hook in HOOKS}
        if errors:
            raise errors[0]

    def costs(self) -> dict[str, dict[str, float]]:
        return {
            entry.name: {"seconds": round(entry.seconds, 6), "failures": entry.failures}
            for entry in self._entries
        }

    def call_one(self, entry: _Entry, hook: str, method: Callable[..., Any], *args: Any) -> Any:
        """Returns `None` if the method fails and the callback is not critical."""
        outer, self.current = self.current, hook
        started = time.perf_counter()
        try:
            return method(*args)
        except Exception as error:
            entry.failures += 1
            if entry.callback.critical or (hook == "on_start" and isinstance(error, ConfigError)):
                raise
            if entry.failures == 1:
                warn(
                    f"{entry.name}.{hook} failed at step {self._run.step} ({describe(error)}). "
                    "Training continues. Its further failures are only counted in run.json.",
                    error,
                )
            if hook == "on_start" or entry.failures == _KEEPS_FAILING:
                self._report_failing(entry, hook, error)
            return None
        finally:
            entry.seconds += time.perf_counter() - started
            self.current = outer

    def _report_failing(self, entry: _Entry, hook: str, error: Exception) -> None:
        how = "failed to start" if hook == "on_start" else f"keeps failing in {hook}"
        self._run.report(
            "callback",
            f"{entry.name} {how} ({describe(error)[:300]}), so it does not do its job. "
            "Fix or remove it; the traceback is in the incident's evidence.",
            action="warn",
            evidence={
                "callback": entry.name,
                "traceback": "".join(traceback.format_exception(error)),
            },
        )


class _RollbackState:
    """A callback's part of a rollback snapshot.

    Tensors in a state usually derive from the weights, so by default such a state is restored with
    the weights. Counters describe the run, which continues, so a state of plain values is not.
    """

    def __init__(self, entry: _Entry, hooks: Dispatcher) -> None:
        self._entry = entry
        self._hooks = hooks

    def state_dict(self) -> Any:
        return self._hooks.call_one(self._entry, "state_dict", self._copyable_state)

    def _copyable_state(self) -> Any:
        """If it cannot be copied, fail here as the callback's error, and not in `Rollback`."""
        state = self._entry.callback.state_dict()
        copy.deepcopy([leaf for leaf in _leaves(state) if not _is_array(leaf)])
        return state

    def load_state_dict(self, state: Any) -> None:
        entry, callback = self._entry, self._entry.callback
        # The tensors may have been created after the snapshot.
        leaves = _leaves([state, self.state_dict()])
        if not (callback.restore_on_rollback or any(map(_is_array, leaves))):
            return
        if state:
            self._hooks.call_one(entry, "load_state_dict", callback.load_state_dict, state)
        else:
            warn(f"{entry.name} is not rolled back: its state_dict() was empty at the snapshot")


def _vouches_for_its_hooks(callback: Callback) -> bool:
    """Whether no hook of a step is overridden further down than `results_needed`."""
    for owner in (callback, *type(callback).__mro__):
        if callable(vars(owner).get("results_needed")):
            return owner is not Callback
        if not vars(owner).keys().isdisjoint(_OF_A_STEP):
            break
    return False


def _leaves(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict) or type(value) in (list, tuple, deque)
    return [leaf for item in items for leaf in _leaves(item)] if is_container else [value]


def _is_array(value: Any) -> bool:
    # NumPy's scalars have a shape too, but they are numbers.
    return hasattr(value, "shape") and hasattr(value, "__len__")


def _warn_of_misspelt_hooks(callback: Callback) -> None:
    cls = type(callback)
    for name in dir(cls):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(cls, name)):
            warn(f"{cls.__name__}.{name} will never be called: {unknown('hook', name, HOOKS)}")
