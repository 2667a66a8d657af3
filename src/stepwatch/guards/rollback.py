"""`Rollback`: restores an earlier, healthy state when a run diverges."""

import math
from typing import Annotated, Any, NamedTuple

import psutil
import pydantic

from stepwatch.api.callback import Callback
from stepwatch.api.host import NativeCheckpoints, Snapshots
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.guards.episodes import marked_suspect
from stepwatch.utils.configurable import WHOLE, Positive
from stepwatch.utils.errors import GuardError

_TRUST_AFTER_STEPS = 20
"""A snapshot is trusted after this many healthy steps. Detecting a slow rise takes as long."""
_MAX_SNAPSHOTS = 2
_FIRST_LOSSES = 5


class _Snapshot(NamedTuple):
    step: int
    state: object
    loss_level: float | None


class Rollback(Callback):
    """Restores the model and optimizer from CPU memory when the run diverges, and continues.

    The step count, the scheduler and the data are not rewound, so training continues on new
    batches. The metric `guard/rollbacks` counts the rollbacks.
    """

    needs = ("snapshots", "learning_rates", "statistics", "updates")
    critical = True

    every: When = 100
    """When to take a snapshot: a number of steps, a time string or a schedule. A snapshot is
    delayed until 20 healthy steps have followed the previous one. With a longer interval, a
    rollback loses more steps, but can undo a slower divergence."""
    max_rollbacks: Annotated[int, pydantic.Field(ge=0), WHOLE] = 3
    """How many rollbacks the whole run may make, across resumes. At the next divergence, the run
    restores a snapshot, saves it as a checkpoint and stops without an error."""
    lr_factor: Annotated[Positive, pydantic.Field(le=1)] = 1.0
    """Each rollback multiplies the learning rate by this factor, above 0 and at most 1. It applies
    on top of the scheduler for the rest of the run, across resumes."""

    _count: int = 0
    _factor: float = 1.0

    def on_start(self, run: Run) -> None:
        run.health.can_roll_back = True
        if not run.clock.step:
            self._count, self._factor = 0, 1.0
        self._kept: list[_Snapshot] = []
        """Oldest first. All but the newest are trusted."""
        self._last_good_step = run.clock.step
        """The latest step at which a snapshot was taken or restored."""
        self._is_pending = self._has_reported_size = False
        self._first_losses: list[float] = []
        """Used as the loss level of a snapshot that was taken before the guards had measured it."""
        self._has_trained = True
        """Whether any update has been applied since the latest rollback."""
        self._needless_before: int | None = None
        """`needless_rollbacks` at the latest rollback. If that count grows, it was needless too."""
        if self._factor != 1:
            self._scale_lr(run)

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train":
            self._take(run)

    def on_step_end(self, run: Run) -> None:
        if not (self._has_reported_size or run.update.skipped):
            self._report_size(run)  # The optimizer creates its state in the first update.
        self._has_trained |= not run.update.skipped
        vitals = run.update.vitals
        if len(self._first_losses) < _FIRST_LOSSES and vitals and vitals.loss is not None:
            self._first_losses += [vitals.loss] * math.isfinite(vitals.loss)
        before = self._needless_before
        if before is not None and run.health.needless_rollbacks > before:
            self._undo_attempt(run)
        self._is_pending |= run.due(self.every)
        is_trusted = run.step - self._last_good_step >= _TRUST_AFTER_STEPS
        is_due = (self._is_pending and is_trusted) or not self._kept
        if is_due and run.health.doubted_since is None:
            self._take(run)
        run.log({"guard/rollbacks": self._count}, reduce="none")

    def on_rollback(self, run: Run) -> None:
        reason, since = run.health.rollback_reason, run.health.doubted_since or run.step + 1
        # The slower the loss rose, the longer the rise went undetected.
        onset = since - _TRUST_AFTER_STEPS - max(0, run.step - since) // 2
        snapshot = self._choose(since, onset)
        # A checkpoint saved at `_last_good_step` is no worse than the snapshot being restored.
        suspect_from = max(onset, self._good_until(snapshot) + 1)
        checkpoints = run.host.checkpoints
        marked = checkpoints.distrust(suspect_from, reason) if checkpoints else []
        evidence = {"reason": reason, "trouble_since": since, "suspect_checkpoints": marked}
        if snapshot is None:
            message = (
                f"Cannot roll back: {reason}, and there is no snapshot from before step {since}."
                f"{marked_suspect(marked)} Restart the job to resume from an earlier checkpoint."
            )
            _report(run, message, "stop", evidence)
            run.ranks.barrier()  # Or the launcher may kill rank 0 before it writes the incident.
            raise GuardError(message)

        _snapshots(run).restore(snapshot.state)
        del self._kept[self._kept.index(snapshot) + 1 :]
        self._last_good_step = run.step
        level = snapshot.loss_level
        run.announce_rollback(max(self._first_losses, default=None) if level is None else level)
        is_exhausted = self._count >= self.max_rollbacks
        advice = self._give_up(run) if is_exhausted else self._count_attempt(run)
        if not self._has_trained:
            advice += " Every step since the last rollback was skipped, so check the data."
        self._has_trained, self._needless_before = False, run.health.needless_rollbacks
        _report(
            run,
            f"Restored the model and optimizer of step {snapshot.step}, because {reason}."
            f"{marked_suspect(marked)} {advice}",
            "stop" if is_exhausted else "rollback",
            {
                **evidence,
                "restored_step": snapshot.step,
                "steps_lost": run.step - snapshot.step,
                "attempt": self._count,
                "lr_factor": self._factor,
            },
        )

    def on_close(self, run: Run) -> None:
        self._kept = []

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "factor": self._factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._factor = state["count"], state["factor"]

    def _take(self, run: Run) -> None:
        del self._kept[: 1 - _MAX_SNAPSHOTS]  # Free memory first, to never hold three.
        with run.paused():
            state = _snapshots(run).take()
        if state is not None:
            self._kept.append(_Snapshot(run.clock.step, state, run.health.loss_level))
            self._last_good_step, self._is_pending = run.clock.step, False

    def _choose(self, since: int, onset: int) -> _Snapshot | None:
        """Pick the newest snapshot from before `onset`, or else the oldest from before `since`.

        The oldest one is either trusted already, or the state that this launch started from.
        """
        trusted = [each for each in self._kept if each.step < onset]
        usable = trusted or [each for each in self._kept[:1] if each.step < since]
        return usable[-1] if usable else None

    def _good_until(self, snapshot: _Snapshot | None) -> int:
        if snapshot is None:
            return -1
        return self._last_good_step if snapshot is self._kept[-1] else snapshot.step

    def _count_attempt(self, run: Run) -> str:
        self._count += 1
        run.log({"guard/rollbacks": self._count}, reduce="none")
        if run.host.checkpoints and run.host.checkpoints.saves_regularly:
            run.request_save("the run has rolled back", unanimous=True)
        advice = f"This is rollback {self._count} of {self.max_rollbacks}. "
        advice += "Training continues with new data"
        if self.lr_factor == 1:
            return f"{advice}. If it happens again, give Rollback an lr_factor below 1."
        self._factor *= self.lr_factor
        self._scale_lr(run)
        return f"{advice} and {self._factor:.3g} times the scheduled learning rate."

    def _undo_attempt(self, run: Run) -> None:
        self._needless_before = None
        self._count -= 1
        if self.lr_factor != 1:
            self._factor /= self.lr_factor
            self._scale_lr(run)
        if run.rank == 0:
            run.report(
                "spike",
                "The loss is still high with the restored weights, so the data has become harder "
                "and the model had not diverged. That rollback does not count towards "
                "max_rollbacks, and its lr_factor is undone. From now on, the loss must rise twice "
                "as far to count as a divergence.",
                action="rebase",
                evidence={"rule": "shift", "attempts_used": self._count},
            )

    def _give_up(self, run: Run) -> str:
        run.request_save("the last good state", unanimous=True)
        run.request_stop(f"the run still diverges after {self._count} rollbacks", unanimous=True)
        resume = "run the same command again"
        if isinstance(run.host.checkpoints, NativeCheckpoints):
            resume = f"resume from the trainer's checkpoint of step {run.step}"
        return (
            f"All {self.max_rollbacks} rollbacks are used, so the run saves this state and stops. "
            f"Lower the learning rate or check the data, and {resume}."
        )

    def _scale_lr(self, run: Run) -> None:
        assert run.host.learning_rates is not None
        run.host.learning_rates.scale(self._factor)

    def _report_size(self, run: Run) -> None:
        self._has_reported_size = True
        size, free = _snapshots(run).size_bytes(_MAX_SNAPSHOTS), psutil.virtual_memory().available
        run.warn(
            f"Rollback's {_MAX_SNAPSHOTS} snapshots take {size / 1e6:,.1f} MB of CPU memory"
            f"{' on each rank' * (run.world_size > 1)}; {free / 1e6:,.0f} MB are free"
        )


def _snapshots(run: Run) -> Snapshots:
    assert run.host.snapshots is not None
    return run.host.snapshots


def _report(run: Run, message: str, action: str, evidence: dict[str, Any]) -> None:
    if run.rank == 0:
        run.report("rollback", message, action=action, evidence=evidence)
