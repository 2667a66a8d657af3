"""What a callback sees of a run, and what it can ask of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.api.clock import Clock, Stage
from stepwatch.api.health import Health
from stepwatch.api.host import Capability, Host, Scalar, Statistic
from stepwatch.api.metrics import Reduce
from stepwatch.api.records import Incident
from stepwatch.api.schedules import Moment, Schedule, When, as_schedule
from stepwatch.engine.counting import BatchCounter
from stepwatch.engine.metrics import MetricsBuffer
from stepwatch.engine.requests import Requests
from stepwatch.engine.step_sync import Update
from stepwatch.engine.stopwatch import Stopwatch
from stepwatch.utils.errors import StepwatchError, UnsupportedError
from stepwatch.utils.messages import Notices

if TYPE_CHECKING:
    from stepwatch.engine.outputs import Outputs


class Run:
    """The one argument that every hook gets. The engine keeps its attributes current."""

    def __init__(
        self,
        *,
        name: str,
        folder: Path,
        host: Host,
        callbacks: Sequence[object],
        clock: Clock,
        buffer: MetricsBuffer,
        requests: Requests,
        stopwatch: Stopwatch,
        outputs: "Outputs",
    ) -> None:
        self.name = name
        self.folder = folder
        self.host = host
        self.clock = clock
        self.rank = host.ranks.rank
        self.local_rank = host.ranks.local_rank
        self.world_size = host.ranks.world_size
        self.stage: Stage = "train"
        self.step = clock.step
        """Where metrics go: the update in progress, otherwise the last one completed."""
        self.update = Update()
        self.error: BaseException | None = None
        """In `on_close`, the exception that is ending the run."""
        # For the built-in callbacks, and no part of the public interface.
        self.hears_of_batches_late = False
        """Whether a step starts only after its first forward pass."""
        self.callbacks = callbacks
        self.health = Health()
        self.stopwatch = stopwatch
        self.outputs = outputs
        self._notices = Notices()
        self._buffer = buffer
        self._requests = requests
        self._counter = BatchCounter(self.warn)
        self.count_with(samples=host.count_samples, tokens=host.count_tokens)
        self._repeats_step = False
        self._statistics_ready = False

    @property
    def model(self) -> Any:
        return self.host.model

    @property
    def optimizers(self) -> Sequence[Any]:
        return self.host.optimizers

    @property
    def is_training(self) -> bool:
        """False in a start in which a trainer only evaluates."""
        return self.host.trains

    @property
    def is_stopping(self) -> bool:
        """Whether the ranks have agreed on a stop or a preemption."""
        return "stop" in self._requests.agreed or "preemption" in self._requests.agreed

    def due(self, when: When) -> bool:
        """Whether `when` picks this step. Batch hooks get a yes for its first micro-batch only."""
        if self._repeats_step:
            return False
        return self._picks(when, self.step)

    def due_next(self, when: When) -> bool:
        """Whether `when` picks the step in progress, or between steps the coming one."""
        return self._picks(when, self.clock.step + 1)

    def _picks(self, when: When, step: int) -> bool:
        schedule = when if isinstance(when, Schedule) else as_schedule(when)
        return schedule.fires(Moment(step, self.clock, self.rank, self.local_rank, self.warn))

    def statistic(self, name: str) -> Statistic | None:
        """A global statistic, such as `grad_norm`, for `on_before_update`. `None` if no data."""
        if self.host.statistics is None:
            raise self._lacking("statistics")
        if not self._statistics_ready:
            raise StepwatchError(f"{name!r} is known in on_before_update, and in no other hook")
        return self.host.statistics.get(name)

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        """Record numbers or one-element tensors. Any subset of the ranks may log a key."""
        self._buffer.record(self.step, metrics, reduce)

    def log_each(self, group: str, statistic: Statistic, *, reduce: Reduce = "none") -> None:
        """Record a statistic for every parameter, as `<group>/<parameter>`."""
        self._buffer.record_each(self.step, group, statistic.names, statistic.values, reduce)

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
        """Record an incident, by default about this step and this rank.

        `message` gives verdict, evidence and next step.
        """
        step, rank = self.step if step is None else step, self.rank if rank is None else rank
        self.outputs.write_incident(
            Incident(step, time.time(), kind, rank, action, message, dict(evidence or {}))
        )

    def warn(self, message: str) -> None:
        """Say this once in the run, on rank 0."""
        if self.rank == 0:
            self._notices.once(message)

    def warn_here(self, message: str) -> None:
        """Say this once in the run, on this rank."""
        self._notices.once(f"on rank {self.rank}, {message}" if self.rank else message)

    def count_with(
        self,
        *,
        samples: Callable[[Any], Scalar] | None = None,
        tokens: Callable[[Any], Scalar] | None = None,
    ) -> None:
        """Have the clock count each micro-batch with these functions."""
        self._counter.samples = samples or self._counter.samples
        self._counter.tokens = tokens or self._counter.tokens

    def request_skip(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Leave the next update out. The step still counts and the scheduler still advances.

        A request reaches the other ranks with the next collective. `unanimous=True` promises that
        every rank makes the same request in the same hook, so that it holds at once.
        """
        if "updates" in self.host.lacks:
            raise self._lacking("updates")
        self._requests.add("skip", reason, unanimous=unanimous)

    def request_save(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Save at the next update boundary."""
        self._requests.add("save", reason, unanimous=unanimous)

    def request_stop(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """End training at the next update boundary."""
        self._requests.add("stop", reason, unanimous=unanimous)

    def request_rollback(self, reason: str = "requested", *, unanimous: bool = False) -> None:
        """Have `on_rollback` called at the next update boundary."""
        self._requests.add("rollback", reason, unanimous=unanimous)

    def request_preemption(self, reason: str = "requested") -> None:
        """Save and stop as `Preemption` does, even in the middle of an evaluation."""
        self._requests.add("preemption", reason, unanimous=False)

    def forbid_saves(self, reason: str) -> None:
        """The state may be corrupt, so this start writes no further checkpoint of stepwatch's."""
        self._requests.add("no more saves", reason, unanimous=False)

    def may_log_later(self, key: str) -> bool:
        """Whether a key that this start's training has not given can still appear."""
        has_evaluated = bool(self.stopwatch.paused_s["evaluation"])
        return self.host.evaluates_between_starts and key.startswith("eval/") and not has_evaluated

    @property
    def may_save(self) -> bool:
        return "no more saves" not in self._requests.agreed

    def _lacking(self, capability: Capability) -> UnsupportedError:
        reason = self.host.lacks.get(capability, "it does not supply them")
        return UnsupportedError(f"{self.host.name} offers no {capability} here: {reason}")
