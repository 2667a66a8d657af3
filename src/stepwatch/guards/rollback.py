"""`Rollback`: takes a diverged run back to where it was healthy."""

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

PROOF_STEPS = 20
"""Healthy steps that must follow a snapshot: the rules see a slow rise about this late."""
_HELD = 2
_FIRST_LOSSES = 5


class _Snapshot(NamedTuple):
    step: int
    state: object
    loss_level: float | None


class Rollback(Callback):
    """On divergence, restores model and optimizer from host memory and goes on with fresh data."""

    needs = ("snapshots", "learning_rates", "statistics", "updates")
    critical = True

    every: When = 100
    """When to take a snapshot. It waits until the one before has had 20 healthy steps."""
    max_rollbacks: Annotated[int, pydantic.Field(ge=0), WHOLE] = 3
    """In the whole run. The next divergence restores, saves and stops."""
    lr_factor: Annotated[Positive, pydantic.Field(le=1)] = 1.0
    """Each rollback multiplies the learning rate by this, for the rest of the run."""

    _count: int = 0
    _factor: float = 1.0

    def on_start(self, run: Run) -> None:
        run.health.can_roll_back = True
        if not run.clock.step:
            self._count, self._factor = 0, 1.0
        self._held: list[_Snapshot] = []
        """Oldest first. All but the newest are proven."""
        self._sound_at = run.clock.step
        """The latest step at which the state was that of a snapshot."""
        self._is_owed = self._has_told_size = False
        self._first_losses: list[float] = []
        """They stand in for the level of a snapshot from before the guards knew one."""
        self._has_trained = True
        """Since the latest rollback."""
        self._needless: int | None = None
        """The guards' count of such rollbacks, while the latest may still turn out to be one."""
        if self._factor != 1:
            self._scale_rate(run)

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train":
            self._take(run)

    def on_step_end(self, run: Run) -> None:
        if not (self._has_told_size or run.update.skipped):
            self._tell_size(run)  # Only now has the optimizer made its state.
        self._has_trained |= not run.update.skipped
        vitals = run.update.vitals
        if len(self._first_losses) < _FIRST_LOSSES and vitals and vitals.loss is not None:
            self._first_losses += [vitals.loss] * math.isfinite(vitals.loss)
        if self._needless is not None and run.health.needless_rollbacks > self._needless:
            self._take_back_attempt(run)
        self._is_owed |= run.due(self.every)
        is_proven = run.step - self._sound_at >= PROOF_STEPS
        is_due = (self._is_owed and is_proven) or not self._held
        if is_due and run.health.doubted_since is None:
            self._take(run)
        run.log({"guard/rollbacks": self._count}, reduce="none")

    def on_rollback(self, run: Run) -> None:
        reason, since = run.health.rollback_reason, run.health.doubted_since or run.step + 1
        # The slower the rise, the longer it has gone unseen.
        onset = since - PROOF_STEPS - max(0, run.step - since) // 2
        snapshot = self._choose(since, onset)
        # What was saved at `_sound_at` is no worse than what is being restored.
        suspect_from = max(onset, self._last_good(snapshot) + 1)
        checkpoints = run.host.checkpoints
        marked = checkpoints.distrust(suspect_from, reason) if checkpoints else []
        evidence = {"reason": reason, "trouble_since": since, "suspect_checkpoints": marked}
        if snapshot is None:
            message = (
                f"Cannot roll back: {reason}, and there is no snapshot from before step {since}."
                f"{marked_suspect(marked)} Start it again, to go on from an earlier checkpoint."
            )
            _report(run, message, "stop", evidence)
            run.ranks.barrier()  # A launcher would end rank 0 before it has written.
            raise GuardError(message)

        _snapshots(run).restore(snapshot.state)
        del self._held[self._held.index(snapshot) + 1 :]
        self._sound_at = run.step
        level = snapshot.loss_level
        run.announce_rollback(max(self._first_losses, default=None) if level is None else level)
        is_spent = self._count >= self.max_rollbacks
        outlook = self._give_up(run) if is_spent else self._go_on(run)
        if not self._has_trained:
            outlook += " Every step since the last rollback was skipped, so suspect the data."
        self._has_trained, self._needless = False, run.health.needless_rollbacks
        _report(
            run,
            f"Restored the model and optimizer of step {snapshot.step}, because {reason}."
            f"{marked_suspect(marked)} {outlook}",
            "stop" if is_spent else "rollback",
            {
                **evidence,
                "restored_step": snapshot.step,
                "steps_lost": run.step - snapshot.step,
                "attempt": self._count,
                "lr_factor": self._factor,
            },
        )

    def on_close(self, run: Run) -> None:
        self._held = []

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "factor": self._factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._factor = state["count"], state["factor"]

    def _take(self, run: Run) -> None:
        del self._held[: 1 - _HELD]  # First, so that there is never a third.
        with run.paused():
            state = _snapshots(run).take()
        if state is not None:
            self._held.append(_Snapshot(run.clock.step, state, run.health.loss_level))
            self._sound_at, self._is_owed = run.clock.step, False

    def _choose(self, since: int, onset: int) -> _Snapshot | None:
        """The oldest needs no proof: it has had it, or it is what the run started from."""
        proven = [each for each in self._held if each.step < onset]
        usable = proven or [each for each in self._held[:1] if each.step < since]
        return usable[-1] if usable else None

    def _last_good(self, snapshot: _Snapshot | None) -> int:
        if snapshot is None:
            return -1
        return self._sound_at if snapshot is self._held[-1] else snapshot.step

    def _go_on(self, run: Run) -> str:
        self._count += 1
        run.log({"guard/rollbacks": self._count}, reduce="none")
        if run.host.checkpoints and run.host.checkpoints.saves_regularly:
            run.request_save("the run has rolled back", unanimous=True)
        outlook = (
            f"This is rollback {self._count} of {self.max_rollbacks}; it goes on with new data"
        )
        if self.lr_factor == 1:
            return f"{outlook}. If the trouble comes back, give Rollback an lr_factor below 1."
        self._factor *= self.lr_factor
        self._scale_rate(run)
        return f"{outlook} and {self._factor:.3g} times the scheduled learning rate."

    def _take_back_attempt(self, run: Run) -> None:
        self._needless = None
        self._count -= 1
        if self.lr_factor != 1:
            self._factor /= self.lr_factor
            self._scale_rate(run)
        if run.rank == 0:
            run.report(
                "spike",
                "The restored weights have the high loss too, so the data has become harder and "
                "the model was sound. That rollback does not count, and the learning rate is as "
                "before. From now on, a divergence must be twice as large.",
                action="rebase",
                evidence={"rule": "shift", "attempts_used": self._count},
            )

    def _give_up(self, run: Run) -> str:
        run.request_save("the last good state", unanimous=True)
        run.request_stop(f"it still diverges after {self._count} rollbacks", unanimous=True)
        resume = "start the same command again"
        if isinstance(run.host.checkpoints, NativeCheckpoints):
            resume = f"give the trainer its checkpoint of step {run.step} to resume from"
        return (
            f"All {self.max_rollbacks} rollbacks are used, so the run saves this state and stops. "
            f"Lower the learning rate or check the data, and {resume}."
        )

    def _scale_rate(self, run: Run) -> None:
        assert run.host.learning_rates is not None
        run.host.learning_rates.scale(self._factor)

    def _tell_size(self, run: Run) -> None:
        self._has_told_size = True
        size, free = _snapshots(run).size_bytes(_HELD), psutil.virtual_memory().available
        run.warn(
            f"Rollback's {_HELD} snapshots take {size / 1e6:,.1f} MB of host memory"
            f"{' on each rank' * (run.world_size > 1)}; {free / 1e6:,.0f} MB are free"
        )


def _snapshots(run: Run) -> Snapshots:
    assert run.host.snapshots is not None
    return run.host.snapshots


def _report(run: Run, message: str, action: str, evidence: dict[str, Any]) -> None:
    if run.rank == 0:
        run.report("rollback", message, action=action, evidence=evidence)
