"""The loss that a run had at each learning rate, for schedules that come back to one."""

from typing import Any

_ALIKE = 1.1


class RateMemory:
    def __init__(self, marks: Any = ()) -> None:
        self.marks: list[list[float]] = [list(mark) for mark in marks]
        """Rates, falling, each with the latest healthy loss at about that rate."""

    def note(self, rate: float, level: float) -> None:
        while self.marks and self.marks[-1][0] * _ALIKE < rate:
            self.marks.pop()
        if self.marks and self.marks[-1][0] < rate * _ALIKE:
            self.marks[-1] = [max(rate, self.marks[-1][0]), level]
        elif rate > 0:
            self.marks.append([rate, level])

    def level_on_return(self, rate: float) -> float | None:
        """Only if the rate has gone up, and no higher than it has been."""
        if not self.marks or rate <= self.marks[-1][0] * _ALIKE:
            return None
        return next((level for high, level in reversed(self.marks) if rate <= high * _ALIKE), None)
