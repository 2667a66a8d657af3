"""Feeds a trainer's own loggers, at the trainer's own pace."""

from collections.abc import Callable

from stepwatch.api.records import Row
from stepwatch.api.sink import Sink
from stepwatch.engine.engine import Engine
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn


class Relay:
    """Sends a whole row on the steps on which the trainer logs.

    Of the steps between, it sends only what the next step does not log again. So a series is
    thinned as the user asked, and a value logged once is neither lost nor repeated.

    The values are rank 0's, taken before ranks average theirs: waiting for that would bring them
    to a logger after the trainer's later steps, which some loggers refuse.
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
        self._held: dict[str, float] = {}
        self._has_failed = False
        if self._send:
            engine.metrics.relay = self._receive

    def catch_up(self) -> None:
        """Send what is due for all steps but the latest."""
        if self._send:
            self._engine.metrics.land(self._engine.clock.step)

    def flush(self) -> None:
        """Send everything."""
        self.catch_up()
        held, self._held = self._held, {}
        self._attempt(held)

    def take(self, step: int) -> dict[str, float]:
        """Send everything but `step`'s values, which the caller will send."""
        self.catch_up()
        if step != self._step:
            self.flush()
        held, self._held = self._held, {}
        return held

    def _receive(self, row: Row) -> None:
        engine = self._engine
        left_out = set(self.logged_by_trainer)
        if engine.run.world_size > 1:
            left_out.update(engine.metrics.buffer.partial_keys())
        assert self._sink is not None
        wanted = engine.outputs.row_for(self._sink, row).metrics
        metrics = {key: value for key, value in wanted.items() if key not in left_out}
        if row.step == self._step:
            self._held |= metrics
        else:
            self._attempt({key: value for key, value in self._held.items() if key not in metrics})
            self._step, self._held = row.step, metrics

    def _attempt(self, metrics: dict[str, float]) -> None:
        if not metrics or not self._send:
            return
        try:
            self._send(self._step, dict(metrics))
        except Exception as error:
            self.report(error)

    def report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            warn(f"a logger of the trainer refused our metrics ({describe(error)})", error)
