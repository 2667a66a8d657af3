"""Quantiles over a sliding window."""

import bisect
from collections import deque
from collections.abc import Iterable


class Window:
    """The latest `size` values. A sorted copy is kept, so a quantile is a single look-up."""

    def __init__(self, size: int, values: Iterable[float] = ()) -> None:
        self.values = deque(values, maxlen=size)
        self._sorted = sorted(self.values)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_full(self) -> bool:
        return len(self.values) == self.values.maxlen

    def add(self, value: float) -> None:
        if self.is_full:
            del self._sorted[bisect.bisect_left(self._sorted, self.values[0])]
        self.values.append(value)
        bisect.insort(self._sorted, value)

    def quantile(self, share: float) -> float:
        return self._sorted[int(share * len(self._sorted))]

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    @property
    def deviation(self) -> float:
        """A robust standard deviation, estimated from the median and the 90th percentile."""
        return (self.quantile(0.9) - self.median) / 1.28
