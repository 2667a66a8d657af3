"""When metrics move: a fixed number of steps after they were logged."""

import time
from collections.abc import Callable, Iterable

from stepwatch.core.exchange import Rider
from stepwatch.core.host import Arrays, Ranks
from stepwatch.core.metrics.buffer import LocalRow, MetricsBuffer
from stepwatch.core.metrics.reduction import Reducer
from stepwatch.core.records import Row

# More than the three rounds that a reduction takes, so that only one is ever under way.
FLUSH_STEPS = 5


class MetricsPipeline:
    """Every `FLUSH_STEPS` steps: copy to the host during the next step, reduce, deliver."""

    def __init__(self, arrays: Arrays, ranks: Ranks, first_step: int) -> None:
        self.buffer = MetricsBuffer(arrays)
        self.taps: list[Callable[[Row], None]] = []
        """Get this rank's own values as soon as they are on the host."""
        self._ranks = ranks
        self._reducer = Reducer(ranks, self.buffer.reductions)
        self._landed: dict[int, LocalRow] = {}
        self._taken_through = first_step
        self._riding: list[LocalRow] = []
        self._rider: Rider[list[Row]] | None = None

    def start_step(self, step: int) -> None:
        if self._is_flush(step):
            self.buffer.start_copy(step - 1)

    @property
    def cargo(self) -> list[float]:
        """What the step's collective should carry for us."""
        return (self._rider and self._rider.cargo) or []

    def receive(self, sums: list[float]) -> None:
        if self._rider and self._rider.cargo is not None:
            self._rider.receive(sums)

    def end_step(self, step: int) -> list[Row]:
        """The rows that are due."""
        rows = self._finish_reduction() if self._rider and self._rider.cargo is None else []
        if self._is_flush(step):
            self._collect()
            rows += self._begin_reduction(step - 1)
        return rows

    def land(self, through_step: int) -> None:
        """Bring this rank's values to the host now. No collective."""
        self.buffer.start_copy(through_step)
        self._collect()

    def drain(self, through_step: int) -> list[Row]:
        """All rows up to a step. With several ranks, all must call it."""
        self.land(through_step)
        rows = self._finish_reduction()
        return rows + self._begin_reduction(through_step) + self._finish_reduction()

    def salvage(self, through_step: int) -> list[Row]:
        """All rows without a collective, for when the other ranks may be gone."""
        self.land(through_step)
        rows = [*self._riding, *self._landed.values()]
        self._rider, self._riding, self._landed = None, [], {}
        if self._ranks.world_size > 1:
            for key in self.buffer.partial_keys():
                for row in rows:
                    row.values.pop(key, None)
        return _unreduced(rows)

    @staticmethod
    def _is_flush(step: int) -> bool:
        return step > 1 and step % FLUSH_STEPS == 1

    def _collect(self) -> None:
        for row in self.buffer.collect():
            for tap in self.taps:
                tap(Row(row.step, row.time, dict(row.values)))
            earlier = self._landed.setdefault(row.step, row)
            if earlier is not row:
                earlier.values.update(row.values)

    def _begin_reduction(self, through_step: int) -> list[Row]:
        # The step last taken comes again, since more may have been logged for it.
        steps = range(self._taken_through, through_step + 1)
        now = time.time()
        rows = [self._landed.pop(step, LocalRow(step, now)) for step in steps]
        self._taken_through = max(self._taken_through, through_step)
        if self._ranks.world_size == 1:
            return _unreduced(rows)
        self._riding, self._rider = rows, Rider(self._reducer.reduce(rows))
        return []

    def _finish_reduction(self) -> list[Row]:
        if self._rider is None:
            return []
        rows = self._rider.finish(self._ranks)
        self._rider, self._riding = None, []
        return [row for row in rows if row.metrics]


def _unreduced(rows: Iterable[LocalRow]) -> list[Row]:
    return [Row(row.step, row.time, row.values) for row in rows if row.values]
