"""The record that the guards of a run share, and the diagnosis that they put into an incident."""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.api.run import Run
from stepwatch.diagnosis.blame import Blame, Offenders, gather_blame
from stepwatch.diagnosis.causes import Explanation, Facts, Resume, cause_sentence, explain
from stepwatch.diagnosis.history import History, Rise, Step
from stepwatch.diagnosis.signals import Signals, is_routine
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import some

_CALM_STEPS = 10
"""Trouble that returns sooner is the same trouble."""
_JUMP_WITHIN = 24
_WARM_UP_STEPS = 32
_MOST_PARAMETERS = 10
_RECORDERS: "weakref.WeakKeyDictionary[Run, dict[int, Recorder]]" = weakref.WeakKeyDictionary()


class Diagnosis(NamedTuple):
    explanation: Explanation
    blame: Blame = Blame()
    rises: Sequence[Rise] = ()
    details: dict[str, Any] = {}  # noqa: RUF012

    @property
    def advice(self) -> str:
        return self.explanation.advice

    @property
    def parameters(self) -> str:
        """A sentence on the gradients that stand out, unless the cause lies outside the model."""
        risen = [each.name for each in self.rises[:3] if 2 <= each.ratio < math.inf]
        if not risen or self.explanation.cause not in ("instability", "unknown"):
            return ""
        return f" Furthest above their usual norms were the gradients of {some(risen)}."

    def sentence(self) -> str:
        return cause_sentence(*self.explanation[:2]) + self.parameters

    def evidence(self) -> dict[str, Any]:
        cause, because, advice, specific = self.explanation
        blame = self.blame if cause in ("data", "unknown") else Blame()
        rises = self.rises[:_MOST_PARAMETERS]
        return {
            "cause": cause,
            "because": because,
            "advice": advice,
            "suspect_samples": blame.indices,
            "suspect_parameters": [each.name for each in rises],
            "times_usual_norm": {each.name: each.ratio for each in rises},
            **(blame.evidence() if blame.suspects else {}),
            **self.details,
            **specific,
        }


def undiagnosed(because: str) -> Diagnosis:
    advice = "Look at the loss and the gradient norm before that step, in `stepwatch report`."
    return Diagnosis(Explanation("unknown", because, advice))


@dataclass
class _Trouble:
    """Bad steps that follow each other closely."""

    since: int
    last: int
    blames: dict[int, Blame] = field(default_factory=dict)
    """Of the first step that a guard examined, and of the latest."""
    diagnosis: Diagnosis | None = None
    """Once the cause is known. It outlives the record of the steps."""


class Recorder:
    """Each guard passes on its hooks, and whichever comes first in a step does the work."""

    def __init__(self, run: Run, optimizer: int) -> None:
        self._history = History(run.host.arrays)
        self.signals = Signals(run) if run.rank == 0 and not optimizer else None
        self._launched_at = run.clock.step
        self._trouble: _Trouble | None = None
        self._last_applied = self._last_repeatable = 0
        self._applied_before = 0
        self._offenders: Offenders | None = None
        self.shows_text = True
        self.rollback_cause: Diagnosis | None = None
        """Set by a guard that requests a rollback for something that is not in the record."""

    @staticmethod
    def of(run: Run, optimizer: int | None = None) -> "Recorder":
        """Return an optimizer's record. By default it is that of the one whose turn it is."""
        index = (run.update.optimizer or 0) if optimizer is None else optimizer
        recorders = _RECORDERS.get(run) or _RECORDERS.setdefault(run, {0: Recorder(run, 0)})
        if index not in recorders:
            recorders[index] = Recorder(run, index)
            recorders[index].shows_text = recorders[0].shows_text
        return recorders[index]

    @staticmethod
    def in_trouble(run: Run) -> "Recorder":
        """Return the record of the first optimizer whose latest steps were bad."""
        first = Recorder.of(run, 0)
        troubled = (each for each in _RECORDERS[run].values() if each._trouble)
        return first if first.rollback_cause else next(troubled, first)

    # The hooks

    def before_forward(self, run: Run) -> None:
        self._looking(run, Signals.attach)

    def evaluation_starts(self, run: Run) -> None:
        self._looking(run, Signals.detach)

    def step_is_measured(self, run: Run) -> None:
        latest, vitals, host = self._history.latest, run.update.vitals, run.host
        if vitals is None or (latest and latest.step == run.step):
            return
        rates = host.learning_rates.current() if host.learning_rates else ()
        held = [host.arrays.hold(each) if host.arrays.is_array(each) else each for each in rates]
        norms = host.statistics.get("grad_norm") if host.statistics else None
        self._history.add(Step(run.step, vitals.loss, vitals.grad_norm, held, norms))
        if self._trouble and run.step - self._trouble.last > _CALM_STEPS:
            self._trouble = None
        self._looking(run, Signals.read)

    def step_ends(self, run: Run) -> None:
        outcomes = {each.optimizer or 0: each.skipped for each in run.update.turns}
        for optimizer, skipped in (outcomes or {0: run.update.skipped}).items():
            own = Recorder.of(run, optimizer) if optimizer else self
            if not skipped and own._last_applied != run.step:
                own._applied_before, own._last_applied = own._last_applied, run.step
        if run.step_starts_after_forward:
            self.before_forward(run)

    def rolled_back(self, run: Run) -> None:
        for each in _RECORDERS[run].values():
            each._trouble = each.rollback_cause = None
        if self.signals:
            self.signals.forget_since(run.health.restored_step or 0)

    def may_look(self, run: Run) -> bool:
        """Whether rank 0 may look closer at this step or the next. The same on all ranks."""
        steps = run.step, run.step + 1
        is_due = any(is_routine(step - self._launched_at) for step in steps)
        return is_due or run.clock.total_steps in steps or self._trouble is not None

    # What the guards find

    def doubt(self, run: Run, since: int) -> None:
        """Say that this step is part of some trouble. Call it on all ranks."""
        is_new = self._trouble is None
        self._trouble = trouble = self._trouble or _Trouble(since, run.step)
        trouble.since, trouble.last = min(since, trouble.since), run.step
        age = run.step - trouble.since
        if is_new or (age >= 8 and age & (age - 1) == 0):
            self._looking(run, Signals.ask)

    def is_repeatable(self, run: Run) -> None:
        self._last_repeatable = run.step

    def examine(self, run: Run) -> Callable[[int], Diagnosis]:
        """Note this bad step's samples. Call it on all ranks, in `on_before_update`.

        Returns:
            A function to call with the last of the bad steps that follow each other.
        """
        self.doubt(run, run.step)
        self._looking(run, Signals.ask)
        trouble, first = self._trouble, run.step
        assert trouble is not None
        if first not in trouble.blames:
            earliest = dict(list(trouble.blames.items())[:1])
            trouble.blames = {**earliest, first: gather_blame(run, shows_text=self.shows_text)}
        blame = trouble.blames[first]
        return lambda last: self._safely(
            run, lambda: self._of_steps(run, trouble, blame, first, last)
        )

    def suspect_ranks(self, run: Run) -> list[int]:
        """Return the ranks with the most suspect samples of the step that was just examined."""
        blame = self._trouble.blames[run.step] if self._trouble else Blame()
        ranks = {each.rank for each in blame.suspects[: blame.culprits or 3]}
        return sorted(ranks) or list(range(run.world_size))

    def diagnose(self, run: Run, since: int | None) -> Diagnosis:
        """Explain the trouble that lasts until now. It uses no collective."""
        if self.rollback_cause:
            return self.rollback_cause
        if since is not None:
            self.doubt(run, since)
        trouble = self._trouble
        if trouble is None:
            return undiagnosed("no guard had doubted the steps before")
        return self._safely(run, lambda: self._of_trouble(run, trouble, run.step))

    def diagnose_rise(self, run: Run, level: float) -> Diagnosis:
        """Explain why the loss is above `level`, even if no guard has doubted the run."""
        first = self._history.latest.step + 1 if self._history.latest else run.step
        while (step := self._history.at(first - 1)) and not (step.loss or 0.0) <= level:
            first -= 1
        trouble = self._trouble or _Trouble(first, run.step)
        return self._safely(run, lambda: self._of_trouble(run, trouble, run.step))

    # Internals

    def _of_steps(
        self, run: Run, trouble: _Trouble, blame: Blame, first: int, last: int
    ) -> Diagnosis:
        own = self._judge(run, blame, first, last)
        if own.explanation.cause == "data" or first == trouble.since:
            if first == trouble.since and own.explanation.cause in ("learning_rate", "restart"):
                trouble.diagnosis = own
            return own
        whole = self._of_trouble(run, trouble, last)
        if whole.explanation.cause == "unknown":
            return own
        return whole._replace(rises=own.rises or whole.rises)

    def _of_trouble(self, run: Run, trouble: _Trouble, last: int) -> Diagnosis:
        if trouble.diagnosis:
            return trouble.diagnosis
        # A rise of the loss is dated by a median, which lags behind the step that began it.
        first = trouble.since
        if usual := self._history.usual(first - 8):
            while (step := self._history.at(first - 1)) and not usual.covers(step):
                first -= 1
        blame = next((each for at, each in trouble.blames.items() if at <= trouble.since), Blame())
        found = self._judge(run, blame, first, last)
        if found.explanation.cause in ("learning_rate", "restart"):
            trouble.diagnosis = found
        return found

    def _judge(self, run: Run, blame: Blame, first: int, last: int) -> Diagnosis:
        history, signals, health = self._history, self.signals, run.health
        steps = history.between(first, last)
        if not steps:
            return undiagnosed("the trouble began before this launch")
        first = steps[0].step
        self._offenders = offenders = self._offenders or Offenders(_earlier_incidents(run))
        climb = history.between(1 if first <= _WARM_UP_STEPS else first - _WARM_UP_STEPS, first)
        applied = self._applied_before if self._last_applied > last else self._last_applied
        worst = max(steps[:8], key=lambda each: each.norm or 0.0) if first < last else steps[0]
        facts = Facts(
            steps=steps,
            before=history.between(first - 2, first - 1),
            after=history.at(last + 1),
            usual=history.usual(first),
            was_skipped=applied < first,
            blame=offenders.recognize(first, blame),
            rises=history.rises(first, first if blame.suspects else worst.step),
            # The rate of a step acts only on the next one.
            jump=history.largest_jump(first - _JUMP_WITHIN, min(first + _JUMP_WITHIN, last - 1)),
            rates={each.step: max(history.rates(each), default=0.0) for each in climb},
            resume=Resume(self._launched_at, health.resumed_with, health.resume_differs)
            if self._launched_at
            else None,
            signals=signals.risen(run, first) if signals else (),
            update=signals.large_update(first - 1) if signals else None,
            is_repeatable=self._last_repeatable >= first,
        )
        explanation = explain(facts)
        if explanation.cause == "data":
            offenders.add(first, facts.blame)
        details: dict[str, Any] = {"timeline": _timeline(facts)}
        if readings := [*facts.signals, *filter(None, [facts.update])]:
            details["signals"] = [each._asdict() for each in readings]
        if signals and signals.why_not:
            details["not_checked"] = f"activations and logits, because {signals.why_not}"
        if facts.is_repeatable:
            details["rerun"] = "same"
        return Diagnosis(explanation, facts.blame, facts.rises, details)

    def _safely(self, run: Run, diagnose: Callable[[], Diagnosis]) -> Diagnosis:
        """A guard must act even if it cannot say why."""
        try:
            return diagnose()
        except Exception as error:
            run.warn(f"cannot find the cause of a bad step ({describe(error)[:200]})")
            return undiagnosed("the search for it failed")

    def _looking(self, run: Run, action: Callable[[Signals, Run], object]) -> None:
        if self.signals is None:
            return
        try:
            action(self.signals, run)
        except Exception as error:
            signals, self.signals = self.signals, None
            run.warn(f"cannot look closer at this model ({describe(error)[:200]})")
            with contextlib.suppress(Exception):
                signals.detach(run)


def _timeline(facts: Facts) -> list[tuple[int, str]]:
    """Return what happened, in order. It is also the answer to which signal rose first."""
    events, usual = [], facts.usual
    if facts.resume and facts.onset - facts.resume.step <= _JUMP_WITHIN:
        events.append((facts.resume.step, "the run was resumed"))
    if jump := facts.jump:
        text = f"group {jump.group}'s learning rate went from {jump.before:.3g} to {jump.after:.3g}"
        events.append((jump.step, text))
    if risen := [each for each in facts.rises if each.ratio >= 3]:
        since = min(each.since for each in risen)
        names = [each.name for each in risen if each.since == since]
        events.append((since, f"the gradients of {some(names)} left their usual range"))
    if usual:
        steps = [*facts.before, *facts.steps]
        if step := next(filter(usual.has_norm_risen, steps), None):
            text = f"the gradient norm was {step.norm:.4g}, after about {usual.norm:.3g}"
            events.append((step.step, text))
        if step := next(filter(usual.has_loss_risen, steps), None):
            events.append(
                (step.step, f"the loss was {step.loss:.4g}, after about {usual.loss:.3g}")
            )
    events += [(each.step, str(each)) for each in (*facts.signals, facts.update) if each]
    if facts.has_passed and facts.after:
        events.append((facts.after.step, "the loss and the gradient norm were normal again"))
    return sorted(events, key=lambda each: each[0])


def _earlier_incidents(run: Run) -> list[dict[str, Any]]:
    """Not from the checkpoint, which may be older than an incident."""
    with contextlib.suppress(Exception):
        return read_incidents(run.folder) if run.rank == 0 else []
    return []
