"""fkat's schedules. Each is one of ours too, so it combines with them and survives a resume."""

import functools
import operator
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from stepwatch.api import schedules as ours
from stepwatch.api.clock import STAGES
from stepwatch.api.schedules import Moment, as_schedule
from stepwatch.compat.fkat._place import Place
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.imports import import_object, import_path


class Schedule(ours.Schedule):
    """A subclass of your own overrides `check`."""

    def check(
        self,
        *,
        stage: str | None = None,
        batch_idx: int | None = None,
        step: int | None = None,
        trainer: Any = None,
    ) -> bool:
        """`step` counts completed updates, and `batch_idx` an epoch's batches from 0."""
        return self._picks(Place.given(stage, batch_idx, step, trainer))

    def fires(self, moment: Moment) -> bool:
        clock = moment.clock
        return picks(self, Place("train", clock.batch_in_epoch, clock.step, None, moment))

    def spec(self) -> Any:
        return {import_path(self): self._arguments()}

    def __and__(self, other: Any) -> "Schedule":
        return CombinedSchedule(operator.and_, [self, other])

    def __or__(self, other: Any) -> "Schedule":
        return CombinedSchedule(operator.or_, [self, other])

    def __invert__(self) -> "Schedule":
        return InvertedSchedule(self)

    def _picks(self, place: Place) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must override check")

    def _arguments(self) -> Any:
        return None


def _accepted(schedule: Any) -> Any:
    """Anything with fkat's `check`, or any of our ways to say when."""
    return schedule if hasattr(schedule, "check") else as_schedule(schedule)


def as_one_of_ours(schedule: Any) -> ours.Schedule:
    schedule = _accepted(schedule)
    is_ours = isinstance(schedule, ours.Schedule)
    return schedule if is_ours else CombinedSchedule(operator.and_, [schedule])


def picks(schedule: Any, place: Place) -> bool:
    if not hasattr(schedule, "check"):
        return bool(place.is_turn and schedule.fires(place.moment))
    if getattr(schedule.check, "__func__", None) is Schedule.check:
        return bool(schedule._picks(place))
    stage, batch_idx, step, trainer, *_ = place
    return bool(schedule.check(stage=stage, batch_idx=batch_idx, step=step, trainer=trainer))


def _spec(schedule: Any) -> Any:
    return schedule.spec() if hasattr(schedule, "spec") else import_path(schedule)


class Never(Schedule):
    def _picks(self, place: Place) -> bool:
        return False


class Always(Schedule):
    def _picks(self, place: Place) -> bool:
        return True


class Fixed(Schedule):
    """While `warmup_steps` or more updates are complete, for `active_steps` of them."""

    def __init__(self, warmup_steps: int, active_steps: int) -> None:
        self._window = ours.Fixed(warmup_steps, active_steps)
        self.warmup_steps, self.active_steps = warmup_steps, active_steps

    def _picks(self, place: Place) -> bool:
        coming = place.moment._replace(step=(place.step or 0) + 1)
        return place.step is not None and self._window.fires(coming)

    def _arguments(self) -> Any:
        return [self.warmup_steps, self.active_steps]


class Every(Schedule):
    """Each batch whose index `n_batches` divides, and once after every `n_steps` updates."""

    def __init__(self, *, n_batches: int = 0, n_steps: int = 0, stage: str | None = None) -> None:
        if not (n_batches or n_steps):
            raise ConfigError("Every needs n_batches or n_steps")
        if stage is not None and stage not in STAGES:
            raise ConfigError(unknown("stage", stage, STAGES))
        self.n_batches = n_batches and ours.Every(n_batches).interval.amount
        self.n_steps, self.stage = n_steps, stage
        self._steps = ours.Every(n_steps) if n_steps else ours.Never()

    def _picks(self, place: Place) -> bool:
        if self.stage not in (None, place.stage):
            return False
        if self.n_batches and place.batch_idx is not None and place.batch_idx % self.n_batches == 0:
            return True
        # An evaluation's first batch stands for it.
        is_first = place.is_turn or (self.stage not in (None, "train") and place.batch_idx == 0)
        return is_first and self._steps.fires(place.moment._replace(step=place.step or 0))

    def _arguments(self) -> Any:
        return {"n_batches": self.n_batches, "n_steps": self.n_steps, "stage": self.stage}


class Elapsed(Schedule):
    """At first, then once `interval` has passed. In training, all ranks pick the same step."""

    def __init__(self, interval: timedelta | str) -> None:
        self.interval = interval
        self._in_training = ours.Elapsed(interval)
        self._fired_at: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._in_training.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_training.load_state_dict(state)

    def _picks(self, place: Place) -> bool:
        if place.has_clock:
            return place.is_turn and self._in_training.fires(place.moment)
        now = time.monotonic()
        if self._fired_at is not None and now - self._fired_at < self._in_training.interval.amount:
            return False
        self._fired_at = now
        return True

    def _arguments(self) -> Any:
        return str(self._in_training.interval)


class _OnRanks(Schedule):
    _ours: Callable[..., ours.Schedule]

    def __init__(self, *ranks: int) -> None:
        self.ranks, self._listed = ranks, type(self)._ours(*ranks)

    def _picks(self, place: Place) -> bool:
        return self._listed.fires(place.moment)

    def _arguments(self) -> Any:
        return list(self.ranks)


class GlobalRank(_OnRanks):
    _ours = ours.GlobalRank


class LocalRank(_OnRanks):
    _ours = ours.LocalRank


class CombinedSchedule(Schedule):
    """Folds `fn` over the answers of all `schedules`."""

    def __init__(self, fn: Callable[[bool, bool], bool] | str, schedules: Iterable[Any]) -> None:
        self.fn = import_object(fn) if isinstance(fn, str) else fn
        self.schedules = [_accepted(each) for each in schedules]
        stateful = (each if isinstance(each, ours.Schedule) else Never() for each in self.schedules)
        self._states = ours.AllOf(*stateful)

    def state_dict(self) -> dict[str, Any]:
        return self._states.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states.load_state_dict(state)

    def _picks(self, place: Place) -> bool:
        return bool(functools.reduce(self.fn, [picks(each, place) for each in self.schedules]))

    def _arguments(self) -> Any:
        return {"fn": import_path(self.fn), "schedules": list(map(_spec, self.schedules))}


class InvertedSchedule(CombinedSchedule):
    def __init__(self, other: Any) -> None:
        super().__init__(operator.and_, [other])

    def _picks(self, place: Place) -> bool:
        return not super()._picks(place)

    def _arguments(self) -> Any:
        return {"other": _spec(self.schedules[0])}


class HasTag(CombinedSchedule):
    """When `schedule` picks a place and the run of the trainer's MLflow logger has the tag."""

    def __init__(self, tag: str, schedule: Any) -> None:
        super().__init__(operator.and_, [schedule])
        self.tag = tag

    def _picks(self, place: Place) -> bool:
        loggers = getattr(place.trainer, "loggers", ())
        return super()._picks(place) and any(self.tag in _tags(each, place) for each in loggers)

    def _arguments(self) -> Any:
        return {"tag": self.tag, "schedule": _spec(self.schedules[0])}


def _tags(logger: Any, place: Place) -> Any:
    if not (hasattr(logger, "run_id") and logger.run_id):
        return ()
    try:
        return logger.experiment.get_run(logger.run_id).data.tags
    except Exception as error:
        place.moment.warn(f"HasTag cannot read the run's tags ({type(error).__name__})")
        return ()
