"""`EarlyStopper` and `ThresholdStopper`: stop a run based on one of its metrics."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.callback import Callback
from stepwatch.api.metrics import never_appeared
from stepwatch.api.run import Run, report_missing_metric
from stepwatch.utils.configurable import WHOLE, Count

_STEPS_BEFORE_WARNING = 100
_Finite = Annotated[float, pydantic.Field(allow_inf_nan=False), WHOLE]


class Stopper(Callback):
    """The base of the stoppers. It passes each step's value of `monitor` to `_hear` once.

    A stopper's decision is part of its state, so a stopped run stays stopped when it is resumed.
    """

    critical = True

    monitor: str

    def __post_init__(self) -> None:
        self._step: int
        self._forget()

    def on_start(self, run: Run) -> None:
        self._has_warned = False
        if not run.clock.step:
            self._forget()
        self._seen: set[str] = set()
        self._is_training = run.host.evaluates_between_starts and bool(run.clock.step)
        self._overdue_at = run.clock.step + _STEPS_BEFORE_WARNING

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train":
            self._is_training = True
            self._stop_if_due(run)

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self._step < 0:
            self._seen.update(metrics)
            if step == self._overdue_at and not self.monitor.startswith("eval/"):
                self._warn_if_missing(run)
        if self._is_training and self.monitor in metrics and step != self._step:
            self._step = step
            self._hear(metrics[self.monitor])
            self._stop_if_due(run)

    def on_stage_end(self, run: Run) -> None:
        if run.stage == "validation":
            self._warn_if_missing(run)
        elif run.stage == "train" and not run.is_stopping and (fault := self._missing()):
            if run.may_log_later(self.monitor):
                run.warn(f"{type(self).__name__} cannot stop the run yet: no evaluation has run")
            else:
                self._warn_if_missing(run)
                report_missing_metric(run, self.monitor, fault)

    def _missing(self) -> str | None:
        has_no_value = self._is_training and self._step < 0
        return never_appeared(self, self.monitor, self._seen) if has_no_value else None

    def _warn_if_missing(self, run: Run) -> None:
        """Only warn, because the metric may still be logged later in the run."""
        if not self._has_warned and (fault := self._missing()):
            self._has_warned = True  # The message changes as further keys appear.
            run.warn(fault)

    def _stop_if_due(self, run: Run) -> None:
        if reason := self._reason():
            run.health.has_reached_goal = True
            run.request_stop(reason, unanimous=True)

    def _forget(self) -> None:
        """Reset the state, for a new run."""
        self._step = -1
        """The step of the latest value."""

    def _hear(self, value: float) -> None:
        """Take a new value of the metric."""
        raise NotImplementedError

    def _reason(self) -> str | None:
        """Return why the run should stop, or `None` to continue."""
        raise NotImplementedError


class EarlyStopper(Stopper):
    """Stops the run when a metric has not improved for a while."""

    monitor: str = "eval/loss"
    """The key of the metric to watch."""
    patience: Count = 3
    """Stop after this many values in a row have not improved on the best value. NaN and Inf never
    count as an improvement."""
    mode: Literal["min", "max"] = "min"
    """`min` if lower values are better, or `max` if higher values are better."""
    min_delta: Annotated[_Finite, pydantic.Field(ge=0)] = 0.0
    """To count as an improvement, a value must beat the best value by more than this amount."""

    def _forget(self) -> None:
        super()._forget()
        self._best: float | None = None
        self._waited = 0

    def on_after_rollback(self, run: Run) -> None:
        self._waited = 0

    def state_dict(self) -> dict[str, Any]:
        goal = [self.monitor, self.mode]
        return {"goal": goal, "step": self._step, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["goal"]) == [self.monitor, self.mode]:
            self._step, self._best, self._waited = state["step"], state["best"], state["waited"]

    def _hear(self, value: float) -> None:
        sign = 1 if self.mode == "max" else -1
        gain = math.inf if self._best is None else sign * (value - self._best)
        if math.isfinite(value) and gain > self.min_delta:
            self._best, self._waited = value, 0
        else:
            self._waited += 1

    def _has_waited_enough(self) -> bool:
        return self._waited >= self.patience

    def _reason(self) -> str | None:
        if not self._has_waited_enough():
            return None
        best = "been finite" if self._best is None else f"improved on {self._best:.6g}"
        return f"{self.monitor} has not {best} in its last {self._waited} values"


class ThresholdStopper(Stopper):
    """Stops the run when a metric reaches a value."""

    monitor: str
    """The key of the metric to watch, such as `eval/loss`."""
    threshold: _Finite
    """The value at which to stop. NaN and Inf never count as reaching it."""
    mode: Literal["min", "max"] = "min"
    """`min` stops at or below the threshold, `max` at or above it."""

    def _forget(self) -> None:
        super()._forget()
        self._reached: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "step": self._step, "reached": self._reached}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self._step, self._reached = state["step"], None
            if state["reached"] is not None:  # The user may have changed the threshold.
                self._hear(state["reached"])

    def _hear(self, value: float) -> None:
        is_past = value >= self.threshold if self.mode == "max" else value <= self.threshold
        if self._reached is None and is_past and math.isfinite(value):
            self._reached = value

    def _reason(self) -> str | None:
        if self._reached is None:
            return None
        return f"{self.monitor} has reached {self._reached:.6g}; the threshold is {self.threshold}"
