"""Compares several attempts at one step, to tell rounding noise from corruption."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from stepwatch.api.reruns import Attempt

_BEYOND_NOISE = 10
_PLAUSIBLE_NOISE = 1e-3
_MOST_NOISE = 0.05
"""Attempts that differ by more than this share are not doing the same computation."""


class Result(NamedTuple):
    """What one rank got in one attempt."""

    loss: float | None
    gradients: Attempt


class Difference(NamedTuple):
    """How far two attempts are apart on one rank, as shares of their sizes."""

    loss: float
    own_gradients: float
    gradients: float

    @property
    def size(self) -> float:
        return max(self.loss, self.gradients)


def difference(one: Result, other: Result) -> Difference:
    ours, theirs = one.gradients.own_sums, other.gradients.own_sums
    scale = math.hypot(*filter(math.isfinite, theirs))
    own = (_share(a, b, scale) for a, b in zip(ours, theirs, strict=False))
    return Difference(
        _share(one.loss or 0.0, other.loss or 0.0),
        max(own, default=0.0),
        max(by_parameter(one, other).values(), default=0.0),
    )


def by_parameter(one: Result, other: Result) -> dict[str, float]:
    """Relative to the total norm, as a gradient that is all rounding may differ wholly."""
    ours, theirs = (
        {name: (total, norm) for name, total, norm in zip(*each.gradients[:3], strict=True)}
        for each in (one, other)
    )
    scale = min(math.hypot(*filter(math.isfinite, each.gradients.norms)) for each in (one, other))
    return {
        name: max(
            _share(a, b, scale)
            for a, b in zip(ours.get(name, (0.0, 0.0)), theirs.get(name, (0.0, 0.0)), strict=True)
        )
        for name in ours | theirs
    }


def _share(one: float, other: float, scale: float | None = None) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return 0.0 if math.isfinite(one) == math.isfinite(other) else math.inf
    scale = scale or max(abs(one), abs(other))
    return abs(one - other) / scale if scale else 0.0


class Comparison:
    """The differences between all pairs of attempts, on all ranks."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[int, int], Sequence[Difference]] = {}

    def add(self, earlier: int, later: int, by_rank: Sequence[Difference]) -> None:
        self._pairs[earlier, later] = by_rank

    def between(self, one: int, other: int) -> float:
        return max(each.size for each in self._pairs[min(one, other), max(one, other)])

    def spread(self, attempts: Sequence[int]) -> float:
        return max(itertools.starmap(self.between, itertools.combinations(attempts, 2)))

    def agrees(self, one: int, other: int, noise: float) -> bool:
        return self.between(one, other) <= _BEYOND_NOISE * noise

    def odd_one(self, count: int, noise: float) -> int | None:
        """Return the attempt that lies beyond the noise among all the others, if there is one."""
        for odd in range(count):
            others = [each for each in range(count) if each != odd]
            spread = self.spread(others)
            limit = _BEYOND_NOISE * max(noise, spread)
            if spread <= _MOST_NOISE and all(self.between(odd, each) > limit for each in others):
                return odd
        return None

    def is_only_noise(self, count: int, noise: float | None) -> bool:
        """Noise may come and go with the shapes of a batch, so allow more than has been seen."""
        limit = _MOST_NOISE if noise is None else max(_BEYOND_NOISE**2 * noise, _PLAUSIBLE_NOISE)
        return self.spread(range(count)) <= min(limit, _MOST_NOISE)

    def ranks_at_fault(self, odd: int, sound: int) -> list[int]:
        """Return the ranks on which the difference arose. The reduction then spreads it."""
        by_rank = self._pairs[min(odd, sound), max(odd, sound)]
        if len(by_rank) == 1:
            return [0]
        for sizes in zip(*by_rank, strict=True):
            # A rank's own noise is far below the fault, which lies beyond the noise of all ranks.
            ranks = [rank for rank, size in enumerate(sizes) if size >= max(sizes) / 3 and size]
            if ranks and len(ranks) < len(sizes) and max(sizes) >= self.between(odd, sound) / 1e3:
                return ranks
        return []
