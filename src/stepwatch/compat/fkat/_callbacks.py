"""fkat's callbacks: stepwatch's own, with schedules checked at the same points as in fkat."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol

import pydantic

from stepwatch.api import schedules as native
from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.compat.fkat._schedules import Query, as_native, selects
from stepwatch.gpu import driver, empty_cache, nvtx_ranges
from stepwatch.gpu.memory import observer
from stepwatch.gpu.nsys import capture
from stepwatch.gpu.tool import Turns
from stepwatch.gpu.xid import callback as xid
from stepwatch.gpu.xid.actions import Actions, by_code, codes_of
from stepwatch.gpu.xid.parsing import XidError
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.messages import warn

_Schedule = Annotated[Any, pydantic.PlainValidator(as_native)]
_EVERY_CODE = "0-9999"


class LightningAction(Protocol):
    """The protocol of an action for `Xid`: any object with a `perform` method."""

    def perform(self, **kwargs: Any) -> Any:
        """Act on a GPU error.

        Args:
            **kwargs: `Xid` passes `trainer`, and the error's code as `xid`.
        """


class _FkatCallback(Callback):
    """Checks the schedule through a public method, so that a user's subclass can override it."""

    _turns: Turns | None
    _run: Run | None = None
    _query: Query | None = None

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

    def _check(self, method: Callable[..., Any], run: Run, index: int | None, is_new: bool) -> None:
        self._query = Query.of(run, index, is_new=is_new)
        try:
            method(run.host.trainer, run.stage, index)
        finally:
            self._query = None

    def _check_at_batch_start(self, method: Callable[..., Any], run: Run) -> None:
        is_new = run.stage == "train" and run.update.micro_batches == 1
        self._check(method, run, self._count_batch(run), is_new)

    def _is_due(self, schedule: Any, trainer: Any, stage: str | None, index: int | None) -> bool:
        step = getattr(trainer, "global_step", None)
        query = self._query or Query.from_check(stage, index, step, trainer)
        return schedule is not None and selects(schedule, query)


class EmptyCache(_FkatCallback, empty_cache.EmptyCache):
    """An `EmptyCache` that checks its schedule after each batch and each epoch, in every stage."""

    schedule: _Schedule | None = None
    """When to release the cached memory: an fkat or a stepwatch schedule. If unset, never."""

    def maybe_empty_cache(self, trainer: Any, stage: str, batch_idx: int | None = None) -> None:
        """Release the CUDA allocator's cached memory if the schedule selects this point.

        Args:
            trainer: The trainer.
            stage: `train`, `validation`, `test` or `predict`.
            batch_idx: The index of the batch in its epoch, or `None` at the end of an epoch.
        """
        if self._is_due(self.schedule, trainer, stage, batch_idx):
            driver.empty_cache()

    def on_batch_start(self, run: Run, batch: Any) -> None:
        index = self._count_batch(run)
        # Only now is it known that the previous micro-batch did not complete the step.
        if run.stage == "train" and run.update.micro_batches > 1:
            self._check(self.maybe_empty_cache, run, index - 1, is_new=False)

    def on_batch_end(self, run: Run) -> None:
        if run.stage != "train":
            self._check(self.maybe_empty_cache, run, self._batches[run.stage] - 1, is_new=False)

    def on_step_end(self, run: Run) -> None:
        self._check(self.maybe_empty_cache, run, self._batches["train"] - 1, is_new=True)

    def on_epoch_end(self, run: Run) -> None:
        self._check(self.maybe_empty_cache, run, None, is_new=False)

    def on_stage_end(self, run: Run) -> None:
        if run.stage != "train":
            self.on_epoch_end(run)


class MemoryObserver(_FkatCallback, observer.MemoryObserver):
    """A `MemoryObserver` that checks its schedule before each batch, in every stage."""

    schedule: _Schedule | None = None
    """When to take a snapshot: an fkat or a stepwatch schedule. If unset, there are no scheduled
    snapshots."""

    def __post_init__(self) -> None:
        self.history = {"max_entries": 1_000_000, **self.history}
        super().__post_init__()
        self._dumps: Counter[str] = Counter()

    def maybe_dump_memory_snapshot(
        self, trainer: Any, stage: str | None = None, batch_idx: int | None = None
    ) -> None:
        """Call `dump_memory_snapshot` if the schedule selects this point.

        Args:
            trainer: The trainer.
            stage: `train`, `validation`, `test` or `predict`.
            batch_idx: The index of the batch in its epoch.
        """
        if self._is_due(self.schedule, trainer, stage, batch_idx):
            self.dump_memory_snapshot(self._run.rank if self._run else 0)

    def dump_memory_snapshot(self, rank: int) -> None:
        """Write a memory snapshot to `artifacts/memory/` in the run folder.

        Args:
            rank: Ignored. The files are always named after this process's own rank.
        """
        if self._run is None:
            raise StepwatchError("dump_memory_snapshot needs a run in progress to write to")
        if self._installed:
            moment = f"step{self._run.clock.step}"
            self._dumps[moment] += 1
            self._act(self._run, f"{moment}-{self._dumps[moment]}")

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self._check_at_batch_start(self.maybe_dump_memory_snapshot, run)


class Xid(_FkatCallback, xid.Xid):
    """An `Xid` that acts on the errors found so far before each batch that is scheduled."""

    actions: dict[Any, Any] = dataclasses.field()
    """A mapping from Xid codes, such as `13,43,63-64`, to an action: an object with
    `perform(**kwargs)`, or any action that `stepwatch.Xid` takes. If two keys share a code, the
    later key wins. A code that is not listed only gets an incident."""
    schedule: _Schedule = dataclasses.field()
    """When to perform the actions: an fkat or a stepwatch schedule."""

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
        """The watcher of this node during a run. `None` on ranks that watch nothing."""
        return self._watcher

    def check(self, trainer: Any, stage: str, batch_idx: int | None) -> None:
        """Perform the actions for the errors found so far, if the schedule selects this point.

        Args:
            trainer: The trainer.
            stage: `train`, `validation`, `test` or `predict`.
            batch_idx: The index of the batch in its epoch.
        """
        if self._run and self._is_due(self.schedule, trainer, stage, batch_idx):
            self._act(self._run, "")

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self._check_at_batch_start(self.check, run)

    def on_batch_end(self, run: Run) -> None:
        self._forbid_saves_if_corrupt(run)

    def _actions_by_code(self) -> dict[int, Actions]:
        """A code that is not listed only gets an incident."""
        chosen = {
            code: functools.partial(self._perform, action) if hasattr(action, "perform") else action
            for code, action in ((code, self.actions[key]) for code, key in self._key_of.items())
        }
        return by_code({_EVERY_CODE: "warn"}) | {
            code: by_code({code: action})[code] for code, action in chosen.items()
        }

    def _perform(self, action: LightningAction, error: XidError) -> None:
        action.perform(trainer=self._run and self._run.host.trainer, xid=error.code)


class _ScheduleAdapter(native.Schedule):
    """Adapts an fkat schedule for a stepwatch callback, which asks about the next batch."""

    def __init__(self, schedule: Any, run: Run) -> None:
        self._schedule, self._run = schedule, run

    def __deepcopy__(self, memo: Mapping[int, Any]) -> "_ScheduleAdapter":
        return self

    def fires(self, moment: native.Moment) -> bool:
        run = self._run
        if run.stage != "train":
            query = Query.of(run, moment.step - 1, is_new=False)._replace(moment=moment)
        else:
            query = Query.of(run, run.clock.batch_in_epoch, is_new=True)._replace(moment=moment)
        return selects(self._schedule, query)


class Nsys(capture.Nsys):
    """An `Nsys` that captures for as long as its fkat schedule selects the next batch."""

    schedule: _Schedule | None = None
    """What to capture: an fkat or a stepwatch schedule. If unset, nothing is captured."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if self._turns:
            self._turns = Turns(_ScheduleAdapter(self.schedule, run))


class Nvtx(nvtx_ranges.Nvtx):
    """An `Nvtx` with no arguments. It emits ranges with durations, where fkat emitted marks."""

    def __init__(self) -> None:
        super().__init__()
