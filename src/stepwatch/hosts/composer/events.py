"""Composer's events, from outside all its algorithms, callbacks and loggers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from composer import Event

from stepwatch.utils.patches import Patches


class Events:
    """A callback would come after the algorithms, which clip, and amid the other callbacks."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        # By identity: an event's own hash and comparison are slow.
        self._before: dict[int, list[Callable[[], None]]] = defaultdict(list)
        self._after: dict[int, list[Callable[[], None]]] = defaultdict(list)
        patches.wrap(trainer.engine, "run_event", self._around)

    def before(self, event: Event, action: Callable[[], None]) -> None:
        self._before[id(event)].append(action)

    def after(self, event: Event, action: Callable[[], None]) -> None:
        self._after[id(event)].append(action)

    def _around(self, run_event: Callable[[Any], Any], event: Any) -> Any:
        for action in self._before.get(id(event), ()):
            action()
        traces = run_event(event)
        for action in self._after.get(id(event), ()):
            action()
        return traces
