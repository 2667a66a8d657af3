"""Checks a resume while it runs, and reports what was verified, what changed and what differs."""

from collections import deque
from collections.abc import Callable
from typing import Any

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import ResultsNeeded
from stepwatch.api.run import Run
from stepwatch.checkpoint import settings
from stepwatch.checkpoint.recorder import StepRecorder, noise_floor_of
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.settings import Changes, Settings
from stepwatch.checkpoint.source import StateCheck
from stepwatch.checkpoint.step_log import (
    Comparison,
    Difference,
    StepLog,
    StepRecord,
    usual_cause,
    what_differs,
)
from stepwatch.engine.engine import Engine
from stepwatch.sinks.console import Console
from stepwatch.utils.changes import listed_changes
from stepwatch.utils.errors import OtherRunError
from stepwatch.utils.messages import INEXACT, counted, some, warn

_NO_STEP_REPEATS = (
    "No step is done twice, so state outside the checkpoint is not checked; "
    "`stepwatch rehearse` checks that."
)


class ResumeCheck(StepRecorder):
    """Logs the steps after each save. After a resume, it compares the steps that are done again.

    Only the launch that saved a checkpoint logs the steps after it. A second resume from it would
    agree with the first one even if both had lost the same state.
    """

    def __init__(
        self,
        engine: Engine,
        resumed: Resume | None,
        asked: Settings,
        batch_checksum: Callable[[Any], Scalar | None],
    ) -> None:
        super().__init__(batch_checksum)
        run = self._run = engine.run
        self._outputs = engine.outputs
        self._resumed = resumed
        self._log = StepLog(run.folder, run.rank)
        self._comparison = Comparison()
        self._is_waiting_for_step = resumed is not None
        self._differs: list[str] = []
        self._doubts: dict[str, bool] = {}
        self._earlier: deque[StepRecord] = deque()
        self._outcome: dict[str, Any] = {"state": "unchecked", "verified_steps": 0}
        self._asked = asked
        if resumed:
            logged = self._log.read(resumed.manifest.id)
            self._earlier.extend(logged[: min(run.ranks.gather(len(logged)).values())])

    @property
    def changed(self) -> Changes:
        """The settings that differ from the checkpoint's. Only rank 0's are compared."""
        resumed, run = self._resumed, self._run
        if resumed is None or run.rank:
            return {}
        saved = {"world_size": resumed.manifest.world_size, **resumed.manifest.settings}
        return settings.changes(saved, {**self._asked, "world_size": run.world_size})

    def note_state(self, check: StateCheck | None) -> str:
        """Take this rank's outcome, and return a sentence on that of all ranks. On all ranks."""
        if check is None:
            return "It has no fingerprint, so the loaded state is not checked."
        run = self._run
        by_rank = run.ranks.gather([check.put_back[:20], check.differs[:20]])
        for rank, (_, differs) in by_rank.items():
            is_everywhere = all(each[1] == differs for each in by_rank.values())
            self._differs += [d if is_everywhere else f"{d} on rank {rank}" for d in differs]
        self._differs = list(dict.fromkeys(self._differs))
        put_back = list(dict.fromkeys(name for names, _ in by_rank.values() for name in names))
        self._outcome |= {"state": "differs" if self._differs else "verified", "put_back": put_back}
        if self._differs:
            return "The loaded state differs from the state at the save."
        matches = "The loaded state matches the state at the save."
        return matches if self._earlier else f"{matches} {_NO_STEP_REPEATS}"

    def doubt(self, reason: str, *, shows_in_steps: bool = True) -> None:
        """Name a known risk to this resume. It is told only if no repeated step can settle it."""
        self._doubts[reason] = shows_in_steps
        if not self._is_waiting_for_step:
            self._tell_doubts()

    def after_save(self, checkpoint_id: str) -> None:
        self.flush(self._run)
        self._log.start(checkpoint_id)

    @property
    def is_recording(self) -> bool:
        return self._log.is_open or bool(self._earlier)

    def on_step_start(self, run: Run) -> None:
        # Only now are the data's settings known in every trainer.
        if not self._is_waiting_for_step:
            return
        self._is_waiting_for_step = False
        changed = settings.effective(self.changed)
        # The comparison uses collectives, and only rank 0 is sure to know of a change.
        if run.ranks.gather(bool(changed or self._differs) or None):
            self._earlier.clear()
        self._report_start(changed)
        self._tell_doubts()
        self._record()

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "now" if self._earlier else "later"

    def receive(self, run: Run, record: StepRecord) -> None:
        self._log.append(record)
        if not self._earlier:
            return
        before = self._earlier.popleft()
        own = self._comparison.compare(before, record, noise_floor_of(run))
        is_over = self._comparison.is_too_noisy or before.step != record.step
        outcomes = run.ranks.gather([own, record.batch is not None] if own or is_over else None)
        found = {r: (Difference(*d), saw) for r, (d, saw) in outcomes.items() if d and not is_over}
        if outcomes:
            self._earlier.clear()
        if found:
            rank = min(found, key=lambda each: found[each][0].what != "batch")
            self._report_difference(rank, *found[rank])
        elif not self._earlier:
            self._report_agreement()

    def on_close(self, run: Run) -> None:
        self._log.close()
        if self._is_waiting_for_step:  # No step was taken, but the user gets the loaded state.
            self._is_waiting_for_step = False
            if not isinstance(run.error, OtherRunError):
                self._report_start({})
            self._record()
        elif self._earlier and self._comparison.steps:
            self._earlier.clear()
            self._report_agreement()

    def _report_start(self, changed: Changes) -> None:
        step = self._run.clock.step
        if changed:
            self._outcome["changed"] = self.changed
            shown = self._run.health.resumed_with = settings.without(self.changed, settings.HINTS)
            self._report(
                f"Resumed at step {step} with other settings: {listed_changes(shown)}. "
                "Training continues with the new settings.",
                {"changed": shown, "exact": True, "differs": []},
            )
        elif seeds := self.changed.get("seed"):
            self._run.warn(
                f"the seed was {seeds[0]} and is now {seeds[1]}, but a resume continues with the "
                "saved random generators. For a run with the new seed, use another run_dir."
            )
        if self._differs:
            self._report(
                f"The resume at step {step} is not exact: the loaded state differs from the "
                f"state at the save in {some(self._differs, 5)}. Usually the script now builds "
                "the model or the optimizer differently, or the checkpoint does not hold that "
                "state. Build them as in the first launch, and resume again.",
                {"changed": {}, "exact": False, "differs": self._differs},
            )

    def _report_difference(self, rank: int, difference: Difference, saw_batch: bool) -> None:
        is_own = difference.what == "batch" and self._run.world_size > 1
        found = what_differs(difference) + f" on rank {rank}" * is_own
        changed = settings.without(self.changed, settings.HINTS)
        totals = {
            name: changed[name] for name in settings.TOTALS if None not in changed.get(name, [None])
        }
        is_explained = bool(totals) and difference.what == "lr"
        if is_explained:
            message = (
                f"The schedule has changed with the length of the run ({listed_changes(totals)}): "
                f"{found}. Training continues with the new schedule."
            )
        else:
            known = [f"A likely cause is that {reason}." for reason in self._doubts]
            cause = usual_cause(difference, saw_batch=saw_batch)
            message = " ".join([f"The resume is not exact: {found}.", *known, cause])
        self._outcome |= {"differs": difference.what, "verified_steps": self._comparison.steps}
        self._record()
        evidence = {"changed": changed, "exact": is_explained, "differs": [difference.what]}
        self._report(
            message,
            {**evidence, "before": difference.before, "now": difference.now},
            difference.step,
        )

    def _report_agreement(self) -> None:
        steps, deviation = self._comparison.steps, self._comparison.deviation
        self._outcome |= {"verified_steps": steps, "deviation": deviation}
        self._record()
        how = f"to within {deviation:.1e}" if deviation else "bit for bit"
        self._run.warn(
            f"the resume is verified on {counted(steps, 'step')}, "
            f"which the previous launch had also done: they agree {how}"
        )

    def _tell_doubts(self) -> None:
        for reason, shows_in_steps in self._doubts.items():
            if not (shows_in_steps and self._earlier):
                self._run.warn(f"{INEXACT}: {reason}")
                self._outcome["doubts"] = list({*self._outcome.get("doubts", ()), reason})

    def _record(self) -> None:
        self._outputs.record_launch({"resume": dict(self._outcome)})

    def _report(self, message: str, evidence: dict[str, Any], step: int | None = None) -> None:
        run = self._run
        run.health.resume_differs += evidence["differs"]
        if run.rank == 0:
            at = run.clock.step if step is None else step
            run.report("resume", message, action="continue", evidence=evidence, step=at)
            if not any(isinstance(sink, Console) for sink in run.sinks):
                warn(message)
