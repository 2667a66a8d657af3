"""Where one rank's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Splits wall time into steps, and keeps evaluation and saving out of them."""

    def __init__(self, elapsed_s: float = 0.0) -> None:
        self._lap_start = time.perf_counter()
        self._origin = self._lap_start - elapsed_s
        self._paused_at = 0.0
        self._pauses = 0

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._origin

    def lap(self) -> float:
        """Training time since the last lap."""
        now = time.perf_counter()
        seconds, self._lap_start = now - self._lap_start, now
        return seconds

    def pause(self) -> None:
        if not self._pauses:
            self._paused_at = time.perf_counter()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._lap_start += time.perf_counter() - self._paused_at

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()
