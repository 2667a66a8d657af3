"""fkat's schedules. Each is also a stepwatch schedule, so the two kinds combine and resume."""

import functools
import operator
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from stepwatch.api import schedules as native
from stepwatch.api.clock import STAGES, Clock
from stepwatch.api.run import Run
from stepwatch.api.schedules import Moment, as_schedule
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.imports import import_object, import_path


class Query(NamedTuple):
    """The arguments of fkat's `check`, and the `Moment` that stepwatch's schedules need."""

    stage: str | None
    batch_idx: int | None
    step: int | None
    """The number of completed steps."""
    trainer: Any
    moment: Moment
    is_new: bool = True
    """False if this step was already checked: in its later micro-batches, or in its validation."""
    has_clock: bool = True
    """Whether `moment` has the clock of a training run."""

    @classmethod
    def from_check(
        cls, stage: str | None, batch_idx: int | None, step: int | None, trainer: Any
    ) -> "Query":
        """Build a query from the arguments of `check`. Without a trainer, no rank matches."""
        rank, local_rank = getattr(trainer, "global_rank", -1), getattr(trainer, "local_rank", -1)
        moment = Moment(step or 0, Clock(), rank, local_rank, lambda _: None)
        return cls(stage, batch_idx, step, trainer, moment, has_clock=False)

    @classmethod
    def of(cls, run: Run, batch_idx: int | None, *, is_new: bool) -> "Query":
        moment = Moment(run.step, run.clock, run.rank, run.local_rank, run.warn)
        step, trainer = run.clock.step, run.host.trainer
        return cls(run.stage, batch_idx, step, trainer, moment, is_new, run.is_training)


class Schedule(native.Schedule):
    """The base class of fkat's schedules. Override `check` to write your own."""

    def check(
        self,
        *,
        stage: str | None = None,
        batch_idx: int | None = None,
        step: int | None = None,
        trainer: Any = None,
    ) -> bool:
        """Return whether the schedule selects this point in the run.

        Args:
            stage: `train`, `validation`, `test` or `predict`.
            batch_idx: The index of the batch in its epoch, from 0, or `None` at the end of an
                epoch.
            step: The number of completed steps.
            trainer: The trainer. `GlobalRank`, `LocalRank` and `HasTag` select nothing without it.
        """
        return self._selects(Query.from_check(stage, batch_idx, step, trainer))

    def fires(self, moment: Moment) -> bool:
        clock = moment.clock
        return selects(self, Query("train", clock.batch_in_epoch, clock.step, None, moment))

    def spec(self) -> Any:
        return {import_path(self): self._arguments()}

    def __and__(self, other: Any) -> "Schedule":
        return CombinedSchedule(operator.and_, [self, other])

    def __or__(self, other: Any) -> "Schedule":
        return CombinedSchedule(operator.or_, [self, other])

    def __invert__(self) -> "Schedule":
        return InvertedSchedule(self)

    def _selects(self, query: Query) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must override check")

    def _arguments(self) -> Any:
        return None


def _as_checkable(schedule: Any) -> Any:
    """Accept any object with fkat's `check`, or anything that `stepwatch.When` accepts."""
    return schedule if hasattr(schedule, "check") else as_schedule(schedule)


def as_native(schedule: Any) -> native.Schedule:
    schedule = _as_checkable(schedule)
    is_native = isinstance(schedule, native.Schedule)
    return schedule if is_native else CombinedSchedule(operator.and_, [schedule])


def selects(schedule: Any, query: Query) -> bool:
    if not hasattr(schedule, "check"):
        return bool(query.is_new and schedule.fires(query.moment))
    if getattr(schedule.check, "__func__", None) is Schedule.check:
        return bool(schedule._selects(query))
    stage, batch_idx, step, trainer, *_ = query
    return bool(schedule.check(stage=stage, batch_idx=batch_idx, step=step, trainer=trainer))


def _spec(schedule: Any) -> Any:
    return schedule.spec() if hasattr(schedule, "spec") else import_path(schedule)


class Never(Schedule):
    """Selects nothing."""

    def _selects(self, query: Query) -> bool:
        return False


class Always(Schedule):
    """Selects every batch, in every stage."""

    def _selects(self, query: Query) -> bool:
        return True


class Fixed(Schedule):
    """Selects one window of consecutive steps.

    Args:
        warmup_steps: The number of steps that are complete when the window opens.
        active_steps: The number of steps in the window.
    """

    def __init__(self, warmup_steps: int, active_steps: int) -> None:
        self._window = native.Fixed(warmup_steps, active_steps)
        self.warmup_steps, self.active_steps = warmup_steps, active_steps

    def _selects(self, query: Query) -> bool:
        coming = query.moment._replace(step=(query.step or 0) + 1)
        return query.step is not None and self._window.fires(coming)

    def _arguments(self) -> Any:
        return [self.warmup_steps, self.active_steps]


class Every(Schedule):
    """Selects every nth batch or every nth step. Give `n_batches`, `n_steps` or both.

    Args:
        n_batches: Select each batch whose index is a multiple of this. 0 turns this rule off.
        n_steps: Select once after every so many steps, but not at step 0. 0 turns this rule off.
        stage: Select only in this stage: `train`, `validation`, `test` or `predict`. With `None`,
            select in all stages.
    """

    def __init__(self, *, n_batches: int = 0, n_steps: int = 0, stage: str | None = None) -> None:
        if not (n_batches or n_steps):
            raise ConfigError("Every needs n_batches or n_steps")
        if stage is not None and stage not in STAGES:
            raise ConfigError(unknown("stage", stage, STAGES))
        self.n_batches = n_batches and native.Every(n_batches).interval.amount
        self.n_steps, self.stage = n_steps, stage
        self._steps = native.Every(n_steps) if n_steps else native.Never()

    def _selects(self, query: Query) -> bool:
        if self.stage not in (None, query.stage):
            return False
        if self.n_batches and query.batch_idx is not None and query.batch_idx % self.n_batches == 0:
            return True
        # For `n_steps`, only the first batch of an evaluation counts.
        is_first = query.is_new or (self.stage not in (None, "train") and query.batch_idx == 0)
        return is_first and self._steps.fires(query.moment._replace(step=query.step or 0))

    def _arguments(self) -> Any:
        return {"n_batches": self.n_batches, "n_steps": self.n_steps, "stage": self.stage}


class Elapsed(Schedule):
    """Selects the first check, then one whenever enough wall time has passed since the last.

    In training, all ranks select the same step.

    Args:
        interval: The minimum wall time between two selections, as a `timedelta` or as a time string
            such as `30min`.
    """

    def __init__(self, interval: timedelta | str) -> None:
        self.interval = interval
        self._in_training = native.Elapsed(interval)
        self._fired_at: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._in_training.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_training.load_state_dict(state)

    def _selects(self, query: Query) -> bool:
        if query.has_clock:
            return query.is_new and self._in_training.fires(query.moment)
        now = time.monotonic()
        if self._fired_at is not None and now - self._fired_at < self._in_training.interval.amount:
            return False
        self._fired_at = now
        return True

    def _arguments(self) -> Any:
        return str(self._in_training.interval)


class _OnRanks(Schedule):
    _native: Callable[..., native.Schedule]

    def __init__(self, *ranks: int) -> None:
        self.ranks, self._listed = ranks, type(self)._native(*ranks)

    def _selects(self, query: Query) -> bool:
        return self._listed.fires(query.moment)

    def _arguments(self) -> Any:
        return list(self.ranks)


class GlobalRank(_OnRanks):
    """Selects every batch, but only on the given ranks.

    Args:
        *ranks: One or more global ranks.
    """

    _native = native.GlobalRank


class LocalRank(_OnRanks):
    """Selects every batch, but only on the given ranks of each node.

    Args:
        *ranks: One or more local ranks.
    """

    _native = native.LocalRank


class CombinedSchedule(Schedule):
    """Combines several schedules with a function. `a & b` and `a | b` build one.

    Args:
        fn: A function of two booleans, such as `operator.and_`, or its import path. It is folded
            over the results of all schedules.
        schedules: The schedules to combine, from fkat or from stepwatch.
    """

    def __init__(self, fn: Callable[[bool, bool], bool] | str, schedules: Iterable[Any]) -> None:
        self.fn = import_object(fn) if isinstance(fn, str) else fn
        self.schedules = [_as_checkable(each) for each in schedules]
        stateful = (
            each if isinstance(each, native.Schedule) else Never() for each in self.schedules
        )
        self._states = native.AllOf(*stateful)

    def state_dict(self) -> dict[str, Any]:
        return self._states.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states.load_state_dict(state)

    def _selects(self, query: Query) -> bool:
        return bool(functools.reduce(self.fn, [selects(each, query) for each in self.schedules]))

    def _arguments(self) -> Any:
        return {"fn": import_path(self.fn), "schedules": list(map(_spec, self.schedules))}


class InvertedSchedule(CombinedSchedule):
    """Selects what another schedule does not select. `~a` builds one.

    Args:
        other: The schedule to invert.
    """

    def __init__(self, other: Any) -> None:
        super().__init__(operator.and_, [other])

    def _selects(self, query: Query) -> bool:
        return not super()._selects(query)

    def _arguments(self) -> Any:
        return {"other": _spec(self.schedules[0])}


class HasTag(CombinedSchedule):
    """Selects what another schedule selects, but only while the MLflow run has a tag.

    Args:
        tag: The name of the tag. It is looked up in the run of the trainer's MLflow logger.
        schedule: When to look for the tag.
    """

    def __init__(self, tag: str, schedule: Any) -> None:
        super().__init__(operator.and_, [schedule])
        self.tag = tag

    def _selects(self, query: Query) -> bool:
        loggers = getattr(query.trainer, "loggers", ())
        return super()._selects(query) and any(self.tag in _tags(each, query) for each in loggers)

    def _arguments(self) -> Any:
        return {"tag": self.tag, "schedule": _spec(self.schedules[0])}


def _tags(logger: Any, query: Query) -> Any:
    if not (hasattr(logger, "run_id") and logger.run_id):
        return ()
    try:
        return logger.experiment.get_run(logger.run_id).data.tags
    except Exception as error:
        query.moment.warn(f"HasTag cannot read the run's tags ({type(error).__name__})")
        return ()
