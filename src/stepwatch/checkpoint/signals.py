"""Catches signals without acting on them, here and in the loader's workers."""

import functools
import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

_shielded: set[int] = set()


class SignalCatcher:
    """The handler only notes the signal. A second Ctrl-C is an ordinary `KeyboardInterrupt`."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.caught: signal.Signals | None = None
        self._interrupts = 0
        self._earlier: dict[int, Any] = {}
        _shield_forked_children()
        for number in {*numbers, signal.SIGINT}:
            self._earlier[number] = signal.signal(number, self._note)
        _shielded.update(self._earlier)

    def restore(self) -> None:
        _shielded.difference_update(self._earlier)
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.caught = self.caught or signal.Signals(number)
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts > 1:
            raise KeyboardInterrupt


@functools.cache
def _shield_forked_children() -> None:
    """A fork hook cannot be removed, so there is one, and it idles when nothing is shielded."""
    if hasattr(os, "register_at_fork") and hasattr(signal, "sigwaitinfo"):
        os.register_at_fork(after_in_child=_obey_only_the_parent)


def _obey_only_the_parent() -> None:
    """Schedulers signal every process of a job, and a dead loader worker would end the step.

    A handler would not do: torch sets its own in each worker, and Python's cannot see the sender.
    """
    numbers, parent = set(_shielded), os.getppid()
    if not numbers:
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def listen() -> None:
        while signal.sigwaitinfo(numbers).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    threading.Thread(target=listen, name="stepwatch-signals", daemon=True).start()
