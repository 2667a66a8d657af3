"""`Rollback`: restores an earlier, healthy state when a run diverges."""

import math
from typing import Annotated, Any, NamedTuple

import psutil
import pydantic

from stepwatch.api.callback import Callback
from stepwatch.api.checkpoints import NativeCheckpoints, Snapshots
from stepwatch.api.health import TRUST_AFTER_STEPS
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.api.update import is_nonfinite
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.guards.episodes import marked_suspect
from stepwatch.utils.configurable import WHOLE, Positive
from stepwatch.utils.errors import GuardError

_MAX_SNAPSHOTS = 2
_FIRST_LOSSES = 5
_NONFINITE_TRIAL_STEPS = 2


class _Snapshot(NamedTuple):
    step: int
    state: object
    """`None` for a snapshot that was lost when the job was restarted."""
    loss_level: float | None


class _Trial(NamedTuple):
    """A rollback that may still be undone."""

    replaced: _Snapshot
    needless_before: int
    marked: list[str]
    """The checkpoints that it marked as suspect."""
    is_for_nonfinite: bool


class Rollback(Callback):
    """Restores the model and optimizer from CPU memory when the run diverges, and continues.

    The step count, the scheduler and the data are not rewound, so training continues on new
    batches. If no snapshot is old enough, as after a resume, it restores a checkpoint. If the
    restored weights prove no better, it returns to those that it replaced. The metric
    `guard/rollbacks` counts the rollbacks.
    """

    needs = ("snapshots", "learning_rates", "statistics", "updates")
    critical = True
    restore_on_rollback = False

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
    warmup_steps: Annotated[int, pydantic.Field(ge=0), WHOLE] = 50
    """After a rollback, the learning rate climbs back from near 0 over this many steps, and over
    twice as many after each further rollback. With 0, it continues at once."""

    _count: int = 0
    _factor: float = 1.0

    def __post_init__(self) -> None:
        self._kept: list[_Snapshot] = []
        """Oldest first. All but the newest are trusted."""
        self._lost: list[list[Any]] = []
        """The step and the loss level of each snapshot that the saved run had."""
        self._last_good_step = 0
        """The latest step at which a snapshot was taken or restored."""
        self._is_pending = False
        self._warmup: list[int] = []
        """The step after which the learning rate began to climb, and the length of the climb."""
        self._trial: _Trial | None = None

    def on_start(self, run: Run) -> None:
        run.health.can_roll_back = True
        if not run.clock.step:
            self._count, self._factor, self._lost = 0, 1.0, []
            self._warmup, self._trial = [], None
        # The lost ones keep their places, so that later ones are taken as without the restart.
        self._kept = [_Snapshot(step, None, level) for step, level in self._lost]
        self._at_launch: _Snapshot | None = None
        """It stands in for the lost ones."""
        if not self._kept:
            self._last_good_step, self._is_pending = run.clock.step, False
        self._has_reported_size = False
        self._first_losses: list[float] = []
        """Used as the loss level of a snapshot that was taken before the guards had measured it."""
        self._has_trained = True
        """Whether any update has been applied since the latest rollback."""
        if self._factor != 1 or self._warmup:
            self._scale_lr(run)

    def on_stage_start(self, run: Run) -> None:
        if run.stage == "train" and self._kept:
            self._at_launch = self._snapshot(run)
        elif run.stage == "train":
            self._take(run)

    def on_step_end(self, run: Run) -> None:
        if not (self._has_reported_size or run.update.skipped):
            self._report_size(run)  # The optimizer creates its state in the first update.
        self._has_trained |= not run.update.skipped
        vitals = run.update.vitals
        if len(self._first_losses) < _FIRST_LOSSES and vitals and vitals.loss is not None:
            self._first_losses += [vitals.loss] * math.isfinite(vitals.loss)
        if self._trial:
            self._judge(run, self._trial)
        if self._warmup:
            self._scale_lr(run)
        self._is_pending |= run.due(self.every)
        is_trusted = run.step - self._last_good_step >= TRUST_AFTER_STEPS
        is_due = (self._is_pending and is_trusted) or not self._kept
        if is_due and run.health.doubted_since is None and not self._trial:
            self._take(run)
        run.log({"guard/rollbacks": self._count}, reduce="none")

    def on_rollback(self, run: Run) -> None:
        reason, since = run.health.rollback_reason, run.health.doubted_since or run.step + 1
        diagnosis = Recorder.in_trouble(run).diagnose(run, run.health.doubted_since)
        if self._kept:  # A metric's collapse may be dated before snapshots that no guard doubted.
            since = max(since, self._kept[0].step + 1)
        # The slower the loss rose, the longer the rise went undetected.
        onset = since - TRUST_AFTER_STEPS - max(0, run.step - since) // 2
        expected = _choose(self._kept, since, onset)
        checkpoints = run.host.checkpoints
        is_exhausted = self._count >= self.max_rollbacks
        self._trial, newest = None, self._kept[-1] if self._kept else None
        if expected and expected.state is not None and expected.step < onset:
            self._kept = [each for each in self._kept if each is expected]  # To never hold three.
        replaced = None if is_exhausted else self._snapshot(run)
        snapshot = self._restore(run, expected, since, onset)
        # A checkpoint saved at `_last_good_step` is no worse than the snapshot being restored.
        suspect_from = max(onset, self._good_until(snapshot, newest) + 1)
        marked = checkpoints.distrust(suspect_from, reason) if checkpoints else []
        evidence = {"reason": reason, "trouble_since": since, "suspect_checkpoints": marked}
        evidence |= diagnosis.evidence()
        if snapshot is None:
            message = (
                f"Cannot roll back: {reason}, and there is neither a snapshot nor a checkpoint "
                f"that can be restored from before step {since}.{marked_suspect(marked)} "
                f"{diagnosis.sentence()} "
                "Restart the job to resume from an earlier checkpoint, or train anew."
            )
            _report(run, message, "stop", evidence)
            run.ranks.barrier()  # Or the launcher may kill rank 0 before it writes the incident.
            raise GuardError(message)

        if expected and expected.step != snapshot.step and expected.state is None:
            _report_lost_snapshot(run, expected.step, snapshot.step)
        self._kept = [*(each for each in self._kept if each.step < snapshot.step), snapshot]
        self._kept, self._at_launch = self._kept[-_MAX_SNAPSHOTS:], None
        self._last_good_step = run.step
        level = snapshot.loss_level
        level = max(self._first_losses, default=None) if level is None else level
        run.announce_rollback(level, step=snapshot.step)
        if replaced:
            self._trial = _Trial(
                replaced, run.health.needless_rollbacks, marked, _is_nonfinite(run)
            )
        outcome = self._give_up(run) if is_exhausted else self._count_attempt(run)
        if not self._has_trained:
            outcome += " Every step since the last rollback was skipped, so check the data."
        advice = diagnosis.advice
        if is_exhausted:
            advice = f"{advice.removesuffix('.')}, and then {_how_to_resume(run)}."
        self._has_trained = False
        _report(
            run,
            f"Restored the model and optimizer of step {snapshot.step}, because {reason}."
            f" {diagnosis.sentence()}{marked_suspect(marked)} {outcome} {advice}",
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
        self._lost = self.state_dict()["snapshots"]
        self._kept, self._at_launch, self._trial = [], None, _trial_from(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "factor": self._factor,
            "snapshots": [[each.step, each.loss_level] for each in self._kept] or self._lost,
            "last_good_step": self._last_good_step,
            "is_pending": self._is_pending,
            "warmup": self._warmup,
            "trial": self._trial and [self._trial.replaced.step, *self._trial[1:]],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._factor = state["count"], state["factor"]
        self._lost = state.get("snapshots", [])
        self._last_good_step = state.get("last_good_step", 0)
        self._is_pending = state.get("is_pending", False)
        self._warmup, self._trial = state.get("warmup", []), _trial_from(state)

    def _snapshot(self, run: Run) -> _Snapshot | None:
        with run.paused():
            state = _snapshots(run).take()
        return None if state is None else _Snapshot(run.clock.step, state, run.health.loss_level)

    def _take(self, run: Run) -> None:
        del self._kept[: 1 - _MAX_SNAPSHOTS]  # Free memory first, to never hold three.
        if all(each.state is not None for each in self._kept):
            self._at_launch = None
        if snapshot := self._snapshot(run):
            self._kept.append(snapshot)
            self._last_good_step, self._is_pending = run.clock.step, False

    def _restore(
        self, run: Run, expected: _Snapshot | None, since: int, onset: int
    ) -> _Snapshot | None:
        """Restore a snapshot if one is old enough, and otherwise a checkpoint."""
        checkpoints = run.host.checkpoints
        held = [each for each in (*self._kept, self._at_launch) if each and each.state is not None]
        if expected and expected.state is not None and expected.step < onset:
            _snapshots(run).restore(expected.state)
            return expected
        levels = {each.step: each.loss_level for each in self._kept}
        steps = checkpoints.restorable_steps() if checkpoints else []
        # A step's loss comes from the previous step's weights, so those are in doubt too.
        on_disk = [_Snapshot(step, None, levels.get(step)) for step in steps if step < since - 1]
        options = sorted({each.step: each for each in (*on_disk, *held)}.values(), key=_step_of)
        while options:
            same = [each for each in options if expected and each.step == expected.step < onset]
            choice = same[0] if same else _choose(options, since, onset)
            if choice is None:
                break
            if choice.state is not None:
                _snapshots(run).restore(choice.state)
                return choice
            if checkpoints and checkpoints.restore(choice.step):
                self._kept = [each for each in self._kept if each.step < choice.step][-1:]
                self._at_launch = None
                return choice._replace(state=_snapshots(run).take())
            options = [each for each in options if each is not choice]
        return None

    def _good_until(self, snapshot: _Snapshot | None, newest: _Snapshot | None) -> int:
        if snapshot is None:
            return -1
        return self._last_good_step if snapshot is newest else snapshot.step

    def _count_attempt(self, run: Run) -> str:
        self._count += 1
        run.log({"guard/rollbacks": self._count}, reduce="none")
        if run.host.checkpoints and run.host.checkpoints.saves_regularly:
            run.request_save("the run has rolled back", unanimous=True)
        advice = f"This is rollback {self._count} of {self.max_rollbacks}. "
        advice += "Training continues with new data"
        self._factor *= self.lr_factor
        if self.warmup_steps:
            self._warmup = [run.step, self.warmup_steps * 2 ** (self._count - 1)]
            advice += f", after a warm-up of {self._warmup[1]} steps,"
        if self._factor != 1 or self._warmup:
            self._scale_lr(run)
        if self.lr_factor == 1:
            return f"{advice.rstrip(',')}."
        return f"{advice} at {self._factor:.3g} times the scheduled learning rate."

    def _judge(self, run: Run, trial: _Trial) -> None:
        if run.health.needless_rollbacks > trial.needless_before:
            self._count -= 1
            self._go_forward(
                run,
                trial,
                "The restored weights are no better, so the model had not diverged, and the data "
                "or the task has probably changed.",
                "That rollback does not count towards max_rollbacks, and the next divergence must "
                "be twice as large.",
            )
        elif not (trial.is_for_nonfinite and _is_nonfinite(run)):
            self._trial = trial if run.health.is_judging_rollback else None
        elif run.step - trial.replaced.step >= _NONFINITE_TRIAL_STEPS:
            # It still counts, or a run whose data stays bad would never end.
            self._go_forward(
                run,
                trial,
                "The steps are not finite with the restored weights either, so the data or the "
                "code is the cause.",
                "Look at the batches of those steps.",
            )

    def _go_forward(self, run: Run, trial: _Trial, finding: str, advice: str) -> None:
        replaced, checkpoints = trial.replaced, run.host.checkpoints
        self._trial, self._warmup = None, []
        self._factor /= self.lr_factor
        self._scale_lr(run)
        evidence: dict[str, Any] = {
            "rule": "shift",
            "attempts_used": self._count,
            "cause": "unknown" if trial.is_for_nonfinite else "data",
            "suspect_samples": [],
            "suspect_parameters": [],
        }
        # Weights that were finite may be ruined all the same, so those marks stay.
        if checkpoints and not trial.is_for_nonfinite:
            checkpoints.trust(trial.marked)
        if replaced.state is None:
            outcome = f"The state of step {replaced.step} was lost when the job restarted."
            _report_lost_snapshot(run, replaced.step, self._kept[-1].step if self._kept else 0)
        else:
            outcome = f"Returned to the model and optimizer of step {replaced.step}."
            evidence["returned_to_step"] = replaced.step
            with run.paused():
                _snapshots(run).restore(replaced.state)
            run.announce_rollback(replaced.loss_level, step=replaced.step)
            if checkpoints and checkpoints.saves_regularly:
                run.request_save("the rollback was undone", unanimous=True)
        if run.rank == 0:
            run.report("spike", f"{finding} {outcome} {advice}", action="rebase", evidence=evidence)

    def _give_up(self, run: Run) -> str:
        run.request_save("the last good state", unanimous=True)
        run.request_stop(f"the run still diverges after {self._count} rollbacks", unanimous=True)
        return (
            f"All {self.max_rollbacks} rollbacks are used, so the run saves this state and stops."
        )

    def _scale_lr(self, run: Run) -> None:
        assert run.host.learning_rates is not None
        share = 1.0
        if self._warmup:
            start, length = self._warmup
            share = min(1.0, (run.clock.step + 1 - start) / length)
            self._warmup = self._warmup if share < 1 else []
        run.host.learning_rates.scale(self._factor * share)

    def _report_size(self, run: Run) -> None:
        self._has_reported_size = True
        size, free = _snapshots(run).size_bytes(_MAX_SNAPSHOTS), psutil.virtual_memory().available
        run.warn(
            f"Rollback's {_MAX_SNAPSHOTS} snapshots take {size / 1e6:,.1f} MB of CPU memory"
            f"{' on each rank' * (run.world_size > 1)}; {free / 1e6:,.0f} MB are free"
        )


def _how_to_resume(run: Run) -> str:
    if isinstance(run.host.checkpoints, NativeCheckpoints):
        return f"resume from the trainer's checkpoint of step {run.step}"
    return "run the same command again"


def _trial_from(state: dict[str, Any]) -> _Trial | None:
    """The trial goes on after a restart, although the replaced state is lost."""
    saved = state.get("trial")
    return _Trial(_Snapshot(saved[0], None, None), *saved[1:]) if saved else None


def _is_nonfinite(run: Run) -> bool:
    update = run.update
    measured = filter(None, [update.vitals, *(each.vitals for each in update.turns)])
    return update.skipped and any(
        is_nonfinite(e.loss) or is_nonfinite(e.grad_norm) for e in measured
    )


def _step_of(snapshot: _Snapshot) -> int:
    return snapshot.step


def _choose(options: list[_Snapshot], since: int, onset: int) -> _Snapshot | None:
    """Pick the newest from before `onset`, or else the oldest if it is from before `since`."""
    trusted = [each for each in options if each.step < onset]
    usable = trusted or [each for each in options[:1] if each.step < since]
    return usable[-1] if usable else None


def _report_lost_snapshot(run: Run, lost: int, restored: int) -> None:
    message = (
        f"The snapshot of step {lost} was lost when the job restarted, so the rollback restored "
        f"step {restored}. The result will not be exactly that of an unbroken run. "
        "The restored state is sound, so nothing needs to be done."
    )
    run.warn(message)
    if run.rank == 0:
        evidence = {"changed": {}, "exact": False, "differs": ["rollback snapshot"]}
        run.report("resume", message, action="fallback", evidence=evidence)


def _snapshots(run: Run) -> Snapshots:
    assert run.host.snapshots is not None
    return run.host.snapshots


def _report(run: Run, message: str, action: str, evidence: dict[str, Any]) -> None:
    if run.rank == 0:
        run.report("rollback", message, action=action, evidence=evidence)
