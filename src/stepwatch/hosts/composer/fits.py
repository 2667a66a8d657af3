"""Lets a script that calls `fit` several times resume in the right one."""

from typing import Any

from composer import Time, Timestamp


def counters(timestamp: Any) -> dict[str, int]:
    return {name: each for name, each in timestamp.state_dict().items() if isinstance(each, int)}


class Fits:
    """`fit(duration=)` counts from the trainer's time, which a resume has moved on."""

    def __init__(self) -> None:
        self.starts: list[dict[str, int]] = []
        """The time at which each call began, in the process that first made it."""
        self.was_preempted = False
        self.has_loaded = False
        """Whether the trainer's time is that of a checkpoint which we have found."""
        self._calls = 0

    def begin(
        self, state: Any, entered: Any, saved: list[dict[str, int]], has_duration: bool
    ) -> bool:
        """Returns whether this call had ended before the checkpoint was saved.

        `entered` is the trainer's time before any load, and `saved` a checkpoint's `starts`.
        """
        index, self._calls = self._calls, self._calls + 1
        self.starts = saved or self.starts
        if index >= len(self.starts):
            self.starts.append(counters(entered))
        elif has_duration:
            total, unit = state.max_duration.value, state.max_duration.unit
            moved = entered.get(unit).value - Timestamp(**self.starts[index]).get(unit).value
            state.max_duration = Time(total - moved, unit)
        is_past = index + 1 < len(self.starts) and state.timestamp >= state.max_duration
        if not is_past:
            del self.starts[index + 1 :]
        return bool(is_past)
