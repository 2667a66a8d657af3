"""Checkpointing for one launch: resuming, saving at save points, and closing."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from stepwatch.api.callback import overrides
from stepwatch.api.metrics import never_appeared
from stepwatch.api.ranks import Ranks
from stepwatch.api.run import report_missing_metric
from stepwatch.checkpoint import ending, ownership, resume, retention, unsent
from stepwatch.checkpoint.directory import CheckpointDirectory, Score, directories_for
from stepwatch.checkpoint.history import History
from stepwatch.checkpoint.in_the_way import check_room, move_aside
from stepwatch.checkpoint.rehearsal import Rehearsal
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import SaveJob
from stepwatch.checkpoint.saver import CheckpointSaver, SaveTimer
from stepwatch.checkpoint.source import Source
from stepwatch.checkpoint.verification import ResumeCheck
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.engine.waiting import patiently_on_rank_zero
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.messages import warn

MAX_FAILURES_IN_A_ROW = 3
SLOW_SAVE_S = 15.0


class _SaveFailed(CheckpointError):
    """All ranks raise this together, so they can still use collectives."""


def is_wanted(plan: Plan) -> bool:
    return _is_preemptible(plan) or any(isinstance(c, CheckpointSaver) for c in plan.callbacks)


def _is_preemptible(plan: Plan) -> bool:
    return any(
        overrides(each, "on_preempted") and "checkpoints" in each.get_needs()
        for each in plan.callbacks
    )


class CheckpointManager:
    """Decides when to save and where to resume from.

    A trainer's adapter calls `find_resume` and `start`, and then `save_point` at every point from
    which a resume would be exact.

    Requested saves go to the first saver that is not `weights_only`. If there is none, they go to
    the run folder.
    """

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        plan.before_start(ranks)
        self._plan = plan
        self._ranks = ranks
        self._savers = [each for each in plan.callbacks if isinstance(each, CheckpointSaver)]
        self.directories = directories_for(plan, ranks)
        self._scheduled = self.directories[: len(self._savers)]
        self._main = next(each for each in self.directories if not each.saver.weights_only)
        self.interrupts_evaluation = _is_preemptible(plan)
        self.saves_regularly = any(not saver.weights_only for saver in self._savers)
        self.resumed: Resume | None = None
        self._is_explicit = False
        self._faults: dict[str, str] = {}
        self._due: list[CheckpointDirectory] = []
        self._save: tuple[CheckpointDirectory, SaveJob] | None = None
        self._failures = 0
        self._scored: dict[CheckpointDirectory, object] = {}
        self._mark: object = None
        self._engine: Engine | None = None
        self._check: ResumeCheck | None = None
        self._early_doubts: list[str] = []

    def find_resume(
        self, given: str | os.PathLike[str] | None = None, *, searches: bool = True
    ) -> Resume | None:
        """Choose the checkpoint to resume from. Call on all ranks.

        `given` is an explicit checkpoint, which need not be stepwatch's. It overrides auto-resume.
        """
        self._is_explicit = given is not None

        def lock() -> None:
            for directory in self.directories:
                if is_wanted(self._plan) or directory.store.names():
                    directory.lock()
            unsent.tell_of_others(self._plan.folder, (each.unsent for each in self.directories))

        patiently_on_rank_zero(self._ranks, lock)
        for directory in self.directories if is_wanted(self._plan) else ():
            directory.disks()
        self.resumed = None
        if given is not None:
            self.resumed = resume.given(given, self._plan.folder / ".transfer-0", self._ranks)
        elif searches and self._plan.resume:
            self.resumed = resume.newest_good(self.directories, self._ranks, self._faults)
        return self.resumed

    def check_room(self, step: int) -> None:
        """Refuse to overwrite later checkpoints. Call this before the run folder is changed."""
        if self.resumed is None or self._is_explicit:
            patiently_on_rank_zero(self._ranks, lambda: check_room(self.directories, step))

    def start(self, engine: Engine, source: Source) -> None:
        self._engine, self._source = engine, source
        self._timer = SaveTimer(engine.clock)
        run, step = engine.run, engine.clock.step
        if self.resumed:
            self._main.saved_step = step
        outcome = self._start_checks(engine, source)
        takes_files = any(sink.takes_files for sink in self._plan.sinks)
        for saver in self._savers:
            if saver.num_checkpoints_to_keep == 0 and not (saver.artifact_name and takes_files):
                run.warn("num_checkpoints_to_keep=0 deletes nothing: no sink uploads checkpoints")
        if run.rank:
            return
        by_fault: dict[str, list[str]] = {}
        for location, fault in self._faults.items():
            by_fault.setdefault(fault, []).append(location)
        for fault, (location, *others) in by_fault.items():
            more = f" and {len(others)} more" if others else ""
            run.report(
                "checkpoint",
                f"Skipped {location}{more}, because {fault}. Resumed from step {step} instead. "
                "Run `stepwatch verify` to check the other checkpoints.",
                action="fallback",
                evidence={"checkpoint": location, "fault": fault, "others": others},
            )
        if self.resumed:
            warn(f"resuming at step {step} from {self.resumed.location}. {outcome}")
            for directory in self._scheduled:
                directory.complete_newest(engine, self._plan.folder)
        elif not step:
            for directory in self.directories:
                move_aside(directory, self._plan.folder)

    def doubt(self, reason: str, *, shows_in_steps: bool = True) -> None:
        """Name a known risk to this resume. It is told only if no repeated step can settle it."""
        if self._check:
            self._check.doubt(reason, shows_in_steps=shows_in_steps)
        else:
            self._early_doubts.append(reason)

    def limit_unless_set(self, keep: int) -> None:
        """Apply the trainer's own limit on the number of checkpoints, if the saver has none."""
        if self._main.keep < 0 and not self._plan.is_rehearsal:
            self._main.keep = keep

    def save(self) -> None:
        self._due.append(self._main)

    def save_again(self) -> None:
        """Replace this step's checkpoints at the next save point. Call on all ranks."""
        self._finish_save()
        for directory in self.directories:
            if directory.saved_step == self._running.clock.step:
                directory.saved_step = None
                self._due.append(directory)

    def distrust(self, since_step: int, reason: str) -> list[str]:
        history = self._history()
        self._note_needs()
        return history.distrust(since_step, reason)

    def trust(self, locations: Collection[str]) -> None:
        self._history().trust(locations)

    def restorable_steps(self) -> list[int]:
        return self._history().restorable_steps()

    def restore(self, step: int) -> bool:
        return self._history().restore(step, self._source)

    def save_point(self, *, final: bool = False) -> None:
        """Write any checkpoints that are due. Call on all ranks, with `final` if training ends."""
        engine = self._running
        # Only one rank may know that the save has ended. The next step's collective tells the rest.
        if self._save and self._save[1].has_news:
            engine.requests.add("finish saving", "it has ended", unanimous=False)
        if "finish saving" in engine.requests.agreed:
            self._finish_save()
        self.note_due()
        final = final or engine.should_stop
        for directory in self._scheduled:
            if self._is_new_best(directory) or final:
                self._due.append(directory)
        if engine.is_preempted:
            self._due.append(self._main)
        failure = None
        try:
            self._write_due(is_last_chance=final)
            if final:
                self._finish_save(is_last_chance=True)
        except _SaveFailed as error:
            failure = error  # A preempted job must still be requeued.
        if engine.is_preempted:
            engine.preempted(self._main.store.location())
        if failure:
            raise CheckpointError(str(failure))

    def note_due(self) -> bool:
        """Check the schedules, and return whether a save is waiting for the next save point."""
        if self._scheduled:
            due = self._timer.due(self._running.run, self._savers)
            self._due += [k for k, is_due in zip(self._scheduled, due, strict=True) if is_due]
        return bool(self._due)

    def mark_weights(self) -> None:
        self._mark = self._source.weights_mark()

    def interrupt_evaluation(self) -> None:
        """Save now, unless any rank has swapped its weights for the evaluation, as EMA does."""
        if not self._ranks.gather(self._source.weights_mark() != self._mark or None):
            self.save_point()

    def best_for_trainer(self, step: int, *, local: bool) -> str | None:
        return self._history().locate(self._main, step, local=local)

    def close(self, error: BaseException | None = None) -> None:
        engine = self._engine
        with ExitStack() as always:
            always.callback(setattr, self, "_engine", None)
            for directory in self.directories:
                always.callback(directory.close, engine.outputs if engine else None)
            if engine is None:
                return
            always.callback(
                self._note_needs, may_roll_back=error is not None or engine.is_preempted
            )
            always.callback(self._pass_on_scores, *self._scheduled)
            if error is None and self._ranks.is_connected:
                self._finish_save(is_last_chance=True)
                has_ended = ending.end_run(
                    engine, self._source, self.directories, self.resumed, self._plan.settings
                )
                self._note_launch(has_ended=has_ended)
                self._check_monitors()
                return
            always.callback(self._note_launch, has_ended=False)
            try:
                # The step was complete, and only the code after it failed.
                if self._ranks.world_size == 1 and self._due and self._has_same_weights():
                    self._write_due()
            finally:
                self._finish_save(alone=True)

    # Internals

    @property
    def _running(self) -> Engine:
        assert self._engine is not None
        return self._engine

    def _history(self) -> History:
        self._finish_save()
        return History(self.directories, self._ranks, self._running.outputs.run_id)

    def _start_checks(self, engine: Engine, source: Source) -> str:
        """Check the loaded state, and return a sentence on the outcome."""
        self._check = ResumeCheck(engine, self.resumed, self._plan.settings, source.batch_checksum)
        if self.resumed or is_wanted(self._plan):  # Otherwise the steps would pay for nothing.
            engine.hooks.add_first(self._check)
        if self._plan.is_rehearsal:
            engine.hooks.add_first(Rehearsal(source))
        if any(str(saver.monitor).startswith("eval/") for saver in self._savers):
            source.follow_evaluations()
        for reason in self._early_doubts:
            self._check.doubt(reason)
        if self.resumed is None:
            return ""
        changed = self._ranks.on_rank_zero(lambda: self._checking.changed)
        return self._check.note_state(source.check_state(self.resumed, changed))

    @property
    def _checking(self) -> ResumeCheck:
        assert self._check is not None
        return self._check

    def _note_needs(self, *, may_roll_back: bool = True) -> None:
        health = self._running.run.health
        for directory in self.directories:
            directory.needs = retention.Needs(
                self._source.pinned_steps() if directory is self._main else (),
                health.doubted_since,
                may_roll_back and health.can_roll_back and not directory.saver.weights_only,
            )

    def _score(self, saver: CheckpointSaver) -> Score | None:
        if saver.score is None:
            return None
        is_current = saver.score[0] == self._running.clock.step
        return Score(*saver.score, self._source.scored_weights() if is_current else None)

    def _pass_on_scores(self, *directories: CheckpointDirectory) -> None:
        """Give checkpoints that were saved before their evaluation their score."""
        for directory in directories:
            score = self._score(directory.saver)
            if score and self._scored.get(directory) != score[:2]:
                self._scored[directory] = score[:2]
                if self._ranks.rank == 0:
                    self._note_needs()
                    with suppress(OSError):  # The clean-up that follows reports it.
                        directory.add_score(self._running.outputs.run_id, score)

    def _note_launch(self, *, has_ended: bool) -> None:
        engine, mark = self._running, None
        if engine.run.error is None or self._ranks.world_size == 1:  # Else the device may hang.
            with suppress(Exception):
                mark = self._source.weights_mark()
        run_id, step = engine.outputs.run_id, engine.clock.step
        if has_ended:
            ownership.note_owner(run_id, self._plan.weights_mark, mark)
        if step != engine.first_step:
            ownership.note_launch(run_id, step, mark, has_ended=has_ended)

    def _has_same_weights(self) -> bool:
        return not self._running.in_step and self._mark == self._source.weights_mark()

    def _is_new_best(self, directory: CheckpointDirectory) -> bool:
        """Whether this step's evaluation score is among the best, so that it must be saved."""
        engine, saver = self._running, directory.saver
        score = saver.score
        if (
            not (score and str(saver.monitor).startswith("eval/"))
            or self._scored.get(directory) == score
        ):
            return False
        self._finish_save()
        self._pass_on_scores(directory)
        run_id = engine.outputs.run_id
        is_current = score[0] == engine.clock.step != directory.saved_step

        def rank() -> bool:
            with _telling_if_slow(f"the list of checkpoints in {directory.store.location()}"):
                directory.apply_retention(run_id)
                return is_current and directory.would_be_best(run_id, score[1])

        return patiently_on_rank_zero(self._ranks, rank)

    def _write_due(self, *, is_last_chance: bool = False) -> None:
        engine, due, self._due = self._running, self._due, []
        step = engine.clock.step
        # A step is saved only once, and the step that this launch began at needs no save.
        directories = [
            k
            for k in self.directories
            if k in due and step not in (k.saved_step, engine.first_step)
        ]
        if not (directories and engine.run.may_save):
            return
        with engine.saving():
            for directory in directories:
                self._finish_save()  # The next capture reuses the previous save's buffers.
                payload = self._source.capture(weights_only=directory.saver.weights_only)
                self._pass_on_scores(directory)
                self._note_needs()
                # A setting that this launch has not found out yet keeps its saved value.
                asked = (
                    self.resumed.manifest.settings if self.resumed else {}
                ) | self._plan.settings
                job = directory.save(engine, payload, asked, self._score(directory.saver))
                self._save = directory, job
                if not directory.saver.weights_only:
                    self._checking.after_save(job.id)
                if directory.is_local and not payload.is_copy:
                    self._finish_save(is_last_chance=is_last_chance)

    def _finish_save(self, *, is_last_chance: bool = False, alone: bool = False) -> None:
        self._running.requests.withdraw("finish saving")
        if self._save is None:
            return
        (directory, save), self._save = self._save, None
        with self._running.stopwatch.paused("saving"):
            awaited = f"the save to {save.location}"
            with _telling_if_slow(awaited) if self._ranks.rank == 0 else nullcontext():
                fault = save.wait_alone() if alone else save.wait()
            if not alone:
                self._source.after_save(save.checkpoint)
            # After an error the other ranks may be gone, and a hook could wait for them for ever.
            if save.checkpoint and not (alone and self._ranks.world_size > 1):
                self._running.hooks.call("on_checkpoint", save.checkpoint)
        self._failures = self._failures + 1 if fault else 0
        if not fault:
            return
        directory.saved_step = None
        is_fatal = not alone and (is_last_chance or self._failures >= MAX_FAILURES_IN_A_ROW)
        message = f"Could not save {save.location}: {fault}. Earlier checkpoints are intact."
        if self._ranks.rank == 0:
            ends = is_fatal or alone
            outlook = (
                "Fix the cause, and start the run again."
                if ends
                else "Fix the cause before the next save."
            )
            self._running.run.report(
                "checkpoint",
                f"{message} {outlook}",
                action="raise" if is_fatal else "continue",
                evidence={"checkpoint": save.location, "fault": fault},
            )
        if is_fatal:
            raise _SaveFailed(message)

    def _check_monitors(self) -> None:
        engine = self._running
        if engine.should_stop or engine.first_step:
            return  # This launch may have been too short to reach an evaluation.
        for saver in self._savers:
            if saver.monitor and (fault := never_appeared(saver, saver.monitor, saver.seen_keys)):
                if not engine.run.may_log_later(saver.monitor):
                    engine.run.warn(fault)
                    report_missing_metric(engine.run, saver.monitor, fault)
                    continue
                engine.run.warn(
                    f"CheckpointSaver cannot keep the best checkpoints by {saver.monitor}: "
                    "it uses only evaluations that run during training, and there was none"
                )


@contextmanager
def _telling_if_slow(awaited: str) -> Iterator[None]:
    message = f"training has waited {SLOW_SAVE_S:g} s for {awaited}"
    timer = threading.Timer(SLOW_SAVE_S, warn, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
