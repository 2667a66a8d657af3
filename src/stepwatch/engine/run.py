"""The `Run` that callbacks get, connected to the parts of the engine."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from stepwatch.api.advice import worded
from stepwatch.api.arrays import Scalar
from stepwatch.api.clock import Clock
from stepwatch.api.health import Health, Outcome
from stepwatch.api.host import Host
from stepwatch.api.metrics import Reduce
from stepwatch.api.optimization import Statistic
from stepwatch.api.records import Incident
from stepwatch.api.run import Request, Run
from stepwatch.api.schedules import Moment, Schedule, When, as_schedule
from stepwatch.api.sink import Sink
from stepwatch.api.update import Counts, Update
from stepwatch.engine.counting import BatchCounter
from stepwatch.engine.dispatch import Dispatcher
from stepwatch.engine.metrics import MetricsBuffer
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.plan import Plan
from stepwatch.engine.requests import Requests
from stepwatch.engine.stopwatch import Stopwatch
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.messages import warn

_BATCH_HOOKS = ("on_batch_start", "on_loss", "on_batch_end")


class EngineRun(Run):
    """Attributes that `Run` does not declare are for the engine alone."""

    def __init__(
        self,
        plan: Plan,
        host: Host,
        clock: Clock,
        *,
        buffer: MetricsBuffer,
        requests: Requests,
        stopwatch: Stopwatch,
        outputs: Outputs,
    ) -> None:
        self.name, self.folder = plan.name, plan.folder
        self.callbacks, self.sinks = plan.callbacks, plan.sinks
        self.host, self.ranks, self.clock = host, host.ranks, clock
        self.rank, self.local_rank = host.ranks.rank, host.ranks.local_rank
        self.world_size = host.ranks.world_size
        self.stage, self.step = "train", clock.step
        self.update, self.health = Update(), Health()
        self.artifacts, self.paused_s = outputs.artifacts, stopwatch.paused_s
        self.hooks = Dispatcher(plan.callbacks, self)
        self.exits: list[tuple[int, Callable[[], None] | None]] = []
        """The arguments of each `request_exit`."""
        self._buffer = buffer
        self._requests, self._agreed = requests, requests.agreed
        self._stopwatch = stopwatch
        self._outputs = outputs
        self._warned: set[str] = set()
        self._counter = BatchCounter(self.warn)
        self._counter.correct = host.count_batch
        self.count_with(samples=host.count_samples, tokens=host.count_tokens)

    @property
    def grad_norm(self) -> float | None:
        if self.update.vitals:
            return self.update.vitals.grad_norm
        if self.hooks.current != "on_before_update":
            raise StepwatchError(
                "run.grad_norm is not available here. Read it in on_before_update. To read it in "
                'a later hook of the step, set needs = ("vitals",) on the callback.'
            )
        norm = self.statistic("grad_norm")
        return None if norm is None else float(norm.total)

    def due(self, when: When, *, step: int | None = None) -> bool:
        if step is None:
            step = self.step
            is_later_batch = self.stage != "train" or self.update.micro_batches > 1
            if is_later_batch and self.hooks.current in _BATCH_HOOKS:
                return False
        schedule = when if isinstance(when, Schedule) else as_schedule(when)
        return schedule.fires(Moment(step, self.clock, self.rank, self.local_rank, self.warn))

    def statistic(self, name: str) -> Statistic | None:
        if self.host.statistics is None:
            raise self._lacking("statistics")
        if self.hooks.current != "on_before_update":
            raise StepwatchError(f"run.statistic({name!r}) is only available in on_before_update")
        return self.host.statistics.get(name)

    def count(self, batch: Any) -> Counts:
        return self._counter.count(batch)

    @property
    def rows(self) -> Scalar | None:
        return self._counter.rows

    def count_with(
        self,
        *,
        samples: Callable[[Any], Scalar] | None = None,
        tokens: Callable[[Any], Scalar] | None = None,
    ) -> None:
        self._counter.samples = samples or self._counter.samples
        self._counter.tokens = tokens or self._counter.tokens

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        self._buffer.record(self.step, metrics, reduce)

    def log_each(self, group: str, statistic: Statistic, *, reduce: Reduce = "none") -> None:
        self._buffer.record_each(self.step, group, statistic.names, statistic.values, reduce)

    def withhold(self, groups: Collection[str], sink: Sink) -> None:
        names = [groups] if isinstance(groups, str) else groups
        self._outputs.withhold([name.removesuffix("/") for name in names], sink)

    def report(
        self,
        kind: str,
        message: str,
        *,
        action: str = "none",
        evidence: Mapping[str, Any] | None = None,
        step: int | None = None,
        rank: int | None = None,
    ) -> None:
        step, rank = self.step if step is None else step, self.rank if rank is None else rank
        words = self.host.advice
        facts = {k: worded(v, words) if type(v) is str else v for k, v in (evidence or {}).items()}
        self._outputs.write_incident(
            Incident(step, time.time(), kind, rank, action, worded(message, words), facts)
        )

    def record_check(self, name: str, outcome: Outcome) -> None:
        if outcome.text:
            outcome = outcome._replace(text=worded(outcome.text, self.host.advice))
        self._outputs.record_check(name, outcome)

    def forward_incident(self, incident: Incident) -> None:
        self._outputs.send_incident(incident)

    def warn(self, message: str) -> None:
        if self.rank == 0:
            self.warn_here(message)

    def warn_here(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            message = worded(message, self.host.advice)
            warn(f"on rank {self.rank}, {message}" if self.rank else message)

    def paused(self) -> AbstractContextManager[None]:
        return self._stopwatch.paused()

    def request_exit(self, code: int, *, after_close: Callable[[], None] | None = None) -> None:
        if self.hooks.current != "on_preempted":
            raise StepwatchError("run.request_exit() is only available in on_preempted")
        self.exits.append((code, after_close))

    def announce_model_change(self) -> None:
        self.hooks.call("on_model_change")

    def announce_rollback(
        self, loss_level: float | None = None, *, step: int | None = None
    ) -> None:
        self.health.clear_doubts()
        self.health.restored_loss_level, self.health.restored_step = loss_level, step
        self.hooks.call("on_after_rollback")

    def _request(self, request: Request, reason: str, unanimous: bool) -> None:
        self._requests.add(request, reason, unanimous=unanimous)
