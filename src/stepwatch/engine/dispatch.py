"""Calls the hooks that callbacks override, and keeps their failures apart."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwatch.api.callback import ALL_HOOKS, HOOKS, Callback, by_unique_name, overrides
from stepwatch.api.host import Array
from stepwatch.api.run import Run
from stepwatch.utils.errors import ConfigError, describe, unknown
from stepwatch.utils.messages import warn


@dataclass
class _Account:
    name: str
    critical: bool
    seconds: float = 0.0
    failures: int = 0


class Dispatcher:
    """The table of hooks for one run."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._run = run
        self._accounts: list[_Account] = []
        self._table: dict[str, list[tuple[_Account, Callable[..., Any]]]] = {
            h: [] for h in ALL_HOOKS
        }
        for name, callback in by_unique_name(callbacks).items():
            account = _Account(name, callback.critical)
            self._accounts.append(account)
            _warn_of_misspelt_hooks(callback)
            for hook in ALL_HOOKS:
                if overrides(callback, hook):
                    self._table[hook].append((account, getattr(callback, hook)))

        if self.listens("_on_phase"):
            run.stopwatch.listener = functools.partial(self.call, "_on_phase")

    def listens(self, hook: str) -> bool:
        return bool(self._table[hook])

    def call(self, hook: str, *args: Any) -> None:
        for account, method in self._table[hook]:
            self._call_one(account, hook, method, args)

    def start(self) -> None:
        """A callback that fails to start gets no further hook but `on_close`."""
        self.call("on_start")
        for hook, entries in self._table.items():
            if hook != "on_close":
                entries[:] = [entry for entry in entries if not entry[0].failures]

    def replace_loss(self, loss: Array) -> Array:
        for account, method in self._table["on_loss"]:
            replacement = self._call_one(account, "on_loss", method, (loss,))
            if replacement is not None:
                loss = replacement
        return loss

    def close(self) -> None:
        """Close every callback, last first, and only then raise a critical one's error."""
        errors = []
        for account, method in reversed(self._table["on_close"]):
            try:
                self._call_one(account, "on_close", method, ())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def costs(self) -> dict[str, dict[str, float]]:
        return {
            account.name: {"seconds": round(account.seconds, 6), "failures": account.failures}
            for account in self._accounts
        }

    def _call_one(
        self, account: _Account, hook: str, method: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        started = time.perf_counter()
        try:
            return method(self._run, *args)
        except Exception as error:
            account.failures += 1
            if account.critical or (hook == "on_start" and isinstance(error, ConfigError)):
                raise
            if account.failures == 1:
                warn(
                    f"{account.name}.{hook} failed at step {self._run.step} ({describe(error)}). "
                    "Training goes on; further failures are only counted, in run.json.",
                    error,
                )
            return None
        finally:
            account.seconds += time.perf_counter() - started


def _warn_of_misspelt_hooks(callback: Callback) -> None:
    cls = type(callback)
    for name in dir(cls):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(cls, name)):
            warn(f"{cls.__name__}.{name} will never be called: {unknown('hook', name, HOOKS)}")
