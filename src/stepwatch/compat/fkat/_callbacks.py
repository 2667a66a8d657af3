"""fkat's callbacks: ours, asked at the places at which fkat asked its schedules."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol

import pydantic

from stepwatch.api import schedules as ours
from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.compat.fkat._place import Place
from stepwatch.compat.fkat._schedules import as_one_of_ours, picks
from stepwatch.gpu import driver, empty_cache, nvtx_ranges
from stepwatch.gpu.memory import observer
from stepwatch.gpu.nsys import capture
from stepwatch.gpu.tool import Turns
from stepwatch.gpu.xid import callback as xid
from stepwatch.gpu.xid.actions import Actions, by_code, codes_of
from stepwatch.gpu.xid.parsing import XidError
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.messages import warn

_Schedule = Annotated[Any, pydantic.PlainValidator(as_one_of_ours)]
_EVERY_CODE = "0-9999"


class LightningAction(Protocol):
    def perform(self, **kwargs: Any) -> Any:
        """`Xid` passes `trainer` and `xid`."""


class _Asking(Callback):
    """Calls a public method at each place, so that a subclass of the user's can override it."""

    _turns: Turns | None
    _run: Run | None = None
    _place: Place | None = None

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._run, self._turns = run, None
        self._batches: Counter[str] = Counter()

    def on_stage_start(self, run: Run) -> None:
        self._batches[run.stage] = 0

    def on_close(self, run: Run) -> None:
        try:
            super().on_close(run)
        finally:
            self._run = None

    def _count_batch(self, run: Run) -> int:
        is_training = run.stage == "train"
        self._batches[run.stage] = (
            run.clock.batch_in_epoch if is_training else self._batches[run.stage] + 1
        )
        return self._batches[run.stage] - 1

    def _ask(self, method: Callable[..., Any], run: Run, index: int | None, is_turn: bool) -> None:
        self._place = Place.of(run, index, is_turn=is_turn)
        try:
            method(run.host.trainer, run.stage, index)
        finally:
            self._place = None

    def _ask_at_batch_start(self, method: Callable[..., Any], run: Run) -> None:
        is_turn = run.stage == "train" and run.update.micro_batches == 1
        self._ask(method, run, self._count_batch(run), is_turn)

    def _is_due(self, schedule: Any, trainer: Any, stage: str | None, index: int | None) -> bool:
        step = getattr(trainer, "global_step", None)
        place = self._place or Place.given(stage, index, step, trainer)
        return schedule is not None and picks(schedule, place)


class EmptyCache(_Asking, empty_cache.EmptyCache):
    """Asks after each batch and each epoch, in every stage."""

    schedule: _Schedule | None = None

    def maybe_empty_cache(self, trainer: Any, stage: str, batch_idx: int | None = None) -> None:
        if self._is_due(self.schedule, trainer, stage, batch_idx):
            driver.empty_cache()

    def on_batch_start(self, run: Run, batch: Any) -> None:
        index = self._count_batch(run)
        # Only now is it known that the micro-batch before did not complete the step.
        if run.stage == "train" and run.update.micro_batches > 1:
            self._ask(self.maybe_empty_cache, run, index - 1, is_turn=False)

    def on_batch_end(self, run: Run) -> None:
        if run.stage != "train":
            self._ask(self.maybe_empty_cache, run, self._batches[run.stage] - 1, is_turn=False)

    def on_step_end(self, run: Run) -> None:
        self._ask(self.maybe_empty_cache, run, self._batches["train"] - 1, is_turn=True)

    def on_epoch_end(self, run: Run) -> None:
        self._ask(self.maybe_empty_cache, run, None, is_turn=False)

    def on_stage_end(self, run: Run) -> None:
        if run.stage != "train":
            self.on_epoch_end(run)


class MemoryObserver(_Asking, observer.MemoryObserver):
    """Asks before each batch, in every stage."""

    schedule: _Schedule | None = None

    def __post_init__(self) -> None:
        self.history = {"max_entries": 1_000_000, **self.history}
        super().__post_init__()
        self._dumps: Counter[str] = Counter()

    def maybe_dump_memory_snapshot(
        self, trainer: Any, stage: str | None = None, batch_idx: int | None = None
    ) -> None:
        if self._is_due(self.schedule, trainer, stage, batch_idx):
            self.dump_memory_snapshot(self._run.rank if self._run else 0)

    def dump_memory_snapshot(self, rank: int) -> None:
        """Into the run's `artifacts/memory/`, under this process's own rank."""
        if self._run is None:
            raise StepwatchError(
                "a snapshot goes into the run's folder, so it needs a run under way"
            )
        if self._installed:
            moment = f"step{self._run.clock.step}"
            self._dumps[moment] += 1
            self._act(self._run, f"{moment}-{self._dumps[moment]}")

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self._ask_at_batch_start(self.maybe_dump_memory_snapshot, run)


class Xid(_Asking, xid.Xid):
    """Performs the actions for the errors found so far, before each batch that is picked."""

    actions: dict[Any, Any] = dataclasses.field()
    schedule: _Schedule = dataclasses.field()

    def __post_init__(self) -> None:
        keys = {key: codes_of(key) for key in self.actions}
        self._key_of = {code: key for key, codes in keys.items() for code in codes}
        for key, codes in keys.items():
            if lost := sorted(code for code in codes if self._key_of[code] != key):
                warn(
                    f"Xid {lost[0]} is under {key!r} and {self._key_of[lost[0]]!r}; the later wins"
                )
        self._actions_by_code()

    @property
    def monitor(self) -> Any:
        """What watches this node, while a run is under way."""
        return self._watcher

    def check(self, trainer: Any, stage: str, batch_idx: int | None) -> None:
        if self._run and self._is_due(self.schedule, trainer, stage, batch_idx):
            self._act(self._run, "")

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self._ask_at_batch_start(self.check, run)

    def on_batch_end(self, run: Run) -> None:
        self._forbid_saves_if_corrupt(run)

    def _actions_by_code(self) -> dict[int, Actions]:
        """A code that is not listed is reported, and nothing more."""
        chosen = {
            code: functools.partial(self._perform, action) if hasattr(action, "perform") else action
            for code, action in ((code, self.actions[key]) for code, key in self._key_of.items())
        }
        return by_code({_EVERY_CODE: "warn"}) | {
            code: by_code({code: action})[code] for code, action in chosen.items()
        }

    def _perform(self, action: LightningAction, error: XidError) -> None:
        action.perform(trainer=self._run and self._run.host.trainer, xid=error.code)


class _InRun(ours.Schedule):
    """For a callback that asks our way, about the batch to come."""

    def __init__(self, schedule: Any, run: Run) -> None:
        self._schedule, self._run = schedule, run

    def __deepcopy__(self, memo: Mapping[int, Any]) -> "_InRun":
        return self

    def fires(self, moment: ours.Moment) -> bool:
        run = self._run
        if run.stage != "train":
            place = Place.of(run, moment.step - 1, is_turn=False)._replace(moment=moment)
        else:
            place = Place.of(run, run.clock.batch_in_epoch, is_turn=True)._replace(moment=moment)
        return picks(self._schedule, place)


class Nsys(capture.Nsys):
    """Captures while the schedule picks the coming batch."""

    schedule: _Schedule | None = None

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if self._turns:
            self._turns = Turns(_InRun(self.schedule, run))


class Nvtx(nvtx_ranges.Nvtx):
    """Ranges with durations, where fkat's set marks."""

    def __init__(self) -> None:
        super().__init__()
