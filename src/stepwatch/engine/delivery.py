"""Hands finished rows to the outputs and the callbacks."""

from types import MappingProxyType

from stepwatch.api.records import Row
from stepwatch.engine.dispatch import Dispatcher
from stepwatch.engine.metrics import MetricsPipeline
from stepwatch.engine.outputs import Outputs


class Delivery:
    def __init__(
        self, metrics: MetricsPipeline, outputs: Outputs, hooks: Dispatcher, world_size: int
    ) -> None:
        self._local = metrics.buffer.local_keys
        self._is_alone = world_size == 1
        self._metrics = metrics
        self._outputs = outputs
        self._hooks = hooks

    def end_step(self, step: int) -> None:
        self._deliver(self._metrics.end_step(step))

    def drain(self, through_step: int) -> None:
        """On all ranks. Returns once the run folder has every row."""
        self._deliver(self._metrics.drain(through_step))
        self._outputs.flush()

    def salvage(self, through_step: int, *, announce: bool) -> None:
        """Without a collective."""
        self._deliver(self._metrics.salvage(through_step), announce=announce)

    def _deliver(self, rows: list[Row], *, announce: bool = True) -> None:
        # All are written first, so that a callback that raises loses none of them.
        for row in rows:
            self._outputs.write(row, self._local)
        for step, _, metrics in rows if announce else ():
            if self._local and not self._is_alone:  # Callbacks hear the same on every rank.
                metrics = {key: value for key, value in metrics.items() if key not in self._local}
            if metrics:
                self._hooks.call("on_metrics", step, MappingProxyType(metrics))
