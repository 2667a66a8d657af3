"""Passes stepwatch's metrics to a trainer's own loggers, as often as the trainer logs."""

from collections.abc import Callable, Mapping
from typing import Any

from stepwatch.api.metrics import is_number
from stepwatch.api.records import Row
from stepwatch.api.sink import Sink
from stepwatch.engine.engine import Engine
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn


class Relay:
    """Sends a complete row on each step on which the trainer logs.

    For the steps in between, it sends only the keys that the next step does not log again. So a
    series is thinned as the user asked, and a value that is logged once arrives exactly once.

    The values are rank 0's, before any reduction over ranks. Reduced values would reach a logger
    after the trainer's later steps, and some loggers reject steps that go backwards.
    """

    def __init__(
        self,
        engine: Engine,
        sink: Sink | None,
        send: Callable[[int, dict[str, float]], None] | None,
    ) -> None:
        self.logged_by_trainer: set[str] = set()
        self._engine = engine
        self._sink = sink
        self._send = send if sink and engine.run.rank == 0 else None
        self._step = 0
        self._pending: dict[str, float] = {}
        self._has_failed = False
        if self._send:
            engine.metrics.relay = self._receive

    def record_trainers_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Log what the trainer's own loggers get anyway. Text and matrices are skipped."""
        numbers = {key: value for key, value in metrics.items() if key and is_number(value)}
        self.logged_by_trainer.update(numbers)
        if numbers and not self._engine.closed:
            self._engine.run.log(numbers)

    def catch_up(self) -> None:
        """Send what is due for all steps but the latest."""
        if self._send:
            self._engine.metrics.land(self._engine.clock.step)

    def flush(self) -> None:
        """Send everything."""
        self.catch_up()
        pending, self._pending = self._pending, {}
        self._try_send(pending)

    def take(self, step: int) -> dict[str, float]:
        """Send everything but `step`'s values, which the caller will send."""
        self.catch_up()
        if step != self._step:
            self.flush()
        pending, self._pending = self._pending, {}
        return pending

    def _receive(self, row: Row) -> None:
        engine = self._engine
        excluded = set(self.logged_by_trainer)
        if engine.run.world_size > 1:
            excluded.update(engine.metrics.buffer.partial_keys())
        assert self._sink is not None
        wanted = engine.outputs.row_for(self._sink, row).metrics
        metrics = {key: value for key, value in wanted.items() if key not in excluded}
        if row.step == self._step:
            self._pending |= metrics
        else:
            self._try_send({k: v for k, v in self._pending.items() if k not in metrics})
            self._step, self._pending = row.step, metrics

    def _try_send(self, metrics: dict[str, float]) -> None:
        if not metrics or not self._send:
            return
        try:
            self._send(self._step, dict(metrics))
        except Exception as error:
            self.report(error)

    def report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            warn(f"a trainer's logger failed on stepwatch's metrics ({describe(error)})", error)
