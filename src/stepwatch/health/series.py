"""A summary of a whole curve in bounded memory."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

WINDOW = 32
_CHUNK, _MAX_BLOCKS = 8, 128
_MIN_VALUES, _ENOUGH_STEPS = 5, 100


class Series:
    """Keeps the first and the latest finite values, and the level of each block in between."""

    def __init__(self) -> None:
        self.count = self.first_step = 0
        self.first: list[float] = []
        self.latest: deque[float] = deque(maxlen=WINDOW)
        self.steps: deque[int] = deque(maxlen=WINDOW)
        self.blocks: list[float] = []
        """Each is the mean of the medians of some chunks. They double in size as the run grows."""
        self._chunks_per_block = 1
        self._open_sum, self._open_chunks = 0.0, 0

    def add(self, step: int, value: float) -> None:
        self.count += 1
        if self.count <= WINDOW:
            self.first.append(value)
            self.first_step = step if self.count == 1 else self.first_step
        self.latest.append(value)
        self.steps.append(step)
        if self.count % _CHUNK == 0:
            self._end_chunk()

    @property
    def span(self) -> int:
        return self.steps[-1] - self.first_step + 1 if self.steps else 0

    def last(self, count: int) -> list[float]:
        return list(self.latest)[-count:]

    def level(self) -> float | None:
        """Return the median of enough recent values. A thinned log needs fewer of them."""
        steps = list(self.steps)
        for count in range(_MIN_VALUES, len(steps) + 1):
            if count == WINDOW or steps[-1] - steps[-count] >= _ENOUGH_STEPS:
                return statistics.median(self.last(count))
        return None

    def forget_latest(self) -> None:
        self.latest.clear()
        self.steps.clear()

    def _end_chunk(self) -> None:
        self._open_sum += statistics.median(self.last(_CHUNK))
        self._open_chunks += 1
        if self._open_chunks == self._chunks_per_block:
            self.blocks.append(self._open_sum / self._open_chunks)
            self._open_sum, self._open_chunks = 0.0, 0
        if len(self.blocks) == _MAX_BLOCKS:
            pairs = zip(self.blocks[::2], self.blocks[1::2], strict=True)
            self.blocks = [a / 2 + b / 2 for a, b in pairs]
            self._chunks_per_block *= 2

    def state_dict(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, deque | list) else v for k, v in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.latest, self.steps = deque(state["latest"], WINDOW), deque(state["steps"], WINDOW)


def noise(values: Sequence[float]) -> float:
    """A robust standard deviation from successive differences, so that a trend adds little."""
    differences = [abs(a - b) for a, b in itertools.pairwise(values)]
    return statistics.median(differences) / 0.954 if differences else 0.0


def log_noise(values: Sequence[float]) -> float:
    return noise([math.log(each) for each in values if each > 0])
