"""Measures where one rank's time goes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepwatch.api.clock import Pause, Phase


class Stopwatch:
    """Splits wall time into steps and phases, and keeps evaluation and saving out of the steps."""

    def __init__(self, elapsed_s: float = 0.0) -> None:
        self.listener: Callable[[Phase], None] | None = None
        """Called when a phase begins, and for each batch during a pause."""
        self._lap_start = time.perf_counter()
        self._origin = self._lap_start - elapsed_s
        self._paused_at = 0.0
        self._phase: Phase = "idle"
        self._pauses: list[Pause] = []
        self._counted_until = 0.0
        self.paused_s: dict[Pause, float] = {"evaluation": 0.0, "saving": 0.0, "idle": 0.0}
        """The totals for this launch. A save during an evaluation counts as saving."""

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._origin

    def lap(self) -> float:
        """Return the training time since the last lap, in seconds."""
        now = time.perf_counter()
        seconds, self._lap_start = now - self._lap_start, now
        return seconds

    def enter(self, phase: Phase) -> None:
        if not self._pauses:
            self._phase = phase
        if self.listener:
            self.listener(self._pauses[-1] if self._pauses else phase)

    def tick(self) -> None:
        """Say that long work within a phase or a pause is making progress."""
        self.enter(self._phase)

    def pause(self, kind: Pause = "idle") -> None:
        self._count_pause()
        if not self._pauses:
            self._paused_at = time.perf_counter()
        self._pauses.append(kind)
        self.enter(kind)

    def resume(self) -> None:
        self._count_pause()
        self._pauses.pop()
        if not self._pauses:
            self._lap_start += time.perf_counter() - self._paused_at
        self.enter(self._phase)

    def _count_pause(self) -> None:
        now = time.perf_counter()
        if kinds := [each for each in self._pauses if each != "idle"] or self._pauses:
            self.paused_s[kinds[-1]] += now - self._counted_until
        self._counted_until = now

    @contextmanager
    def paused(self, kind: Pause = "idle") -> Iterator[None]:
        self.pause(kind)
        try:
            yield
        finally:
            self.resume()
