"""Gives a past run the findings and the verdict that it would have got while it ran."""

from pathlib import Path
from typing import NamedTuple

from stepwatch.api.health import Health as GuardState
from stepwatch.api.health import Objective, Outcome
from stepwatch.api.update import is_nonfinite
from stepwatch.engine.objective import Clue, FirstLosses, clue_in_keys
from stepwatch.guards.rules.detector import guard_outcomes
from stepwatch.health import callback
from stepwatch.health.curves import Curves
from stepwatch.replay.alarms import Alarm, Guards, Point
from stepwatch.replay.curves import Curve
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.incidents import FINDING
from stepwatch.verdict.judge import Health, checked_and_not, judge, worst


class Finding(NamedTuple):
    step: int
    check: str
    message: str


class Review(NamedTuple):
    alarms: list[Alarm]
    findings: list[Finding]
    open: list[str]
    """The checks whose fault had not ended when the log did."""
    health: Health
    checked: list[str]
    not_checked: dict[str, str]


def review(curve: Curve, objective: Objective | None, folder: Path | None) -> Review:
    """A run `folder` also has what no curve shows, such as its model's findings."""
    run = Glance(folder) if folder else None
    clue = clue_in_keys(curve.names)
    if objective:
        clue = Clue(objective, "--objective says so")
    elif run and run.objective:
        clue = Clue(*run.objective)
    replay = _Replay(clue, run)
    replay.curves.total_steps = curve.points[-1].step
    for point in curve.points:
        replay.observe(point)
    replay.curves.judge(is_final=run is None or run.state in ("finished", "stopped"))
    replay.note_findings(curve.points[-1].step)

    checks = dict.fromkeys(callback.NAMES, Outcome("unchecked", "a log does not show this"))
    checks |= replay.outcomes()
    findings = replay.findings
    health = _health(curve, replay.guards.alarms, findings, checks)
    if run:
        # The live checks had every value. The replay adds only the checks that they did not make.
        made = {name: each for name, each in run.checks.items() if each.state != "unchecked"}
        added = {name: each for name, each in checks.items() if name not in made}
        findings = {name: each for name, each in findings.items() if name in added}
        health = worst(judge(run).health, _health(None, [], findings, added))
        checks |= made
        for group in run.incidents.groups:
            if group.cause.startswith(FINDING):
                name, first = group.cause.removeprefix(FINDING), group.kept[0]
                findings[name] = Finding(first.step, name, first.message)
    still_open = sorted(name for name, each in checks.items() if each.state == "open")
    in_order = sorted(findings.values())
    return Review(replay.guards.alarms, in_order, still_open, health, *checked_and_not(checks))


class _Replay:
    def __init__(self, clue: Clue | None, run: Glance | None) -> None:
        self.guards, self.curves = Guards(), Curves()
        self.findings: dict[str, Finding] = {}
        self._state = GuardState()
        self._first_losses = None if clue else FirstLosses()
        self._restored = {at: step for step, at, _ in run.incidents.undone} if run else {}
        self._rollbacks = 0.0
        self._take(clue)

    def observe(self, point: Point) -> None:
        step, loss, norm, rate = point[:4]
        if self._first_losses:
            self._take(self._first_losses.observe(loss, norm))
        self.guards.observe(point, is_supervised=self._state.objective == "supervised")
        is_training = loss is not None or norm is not None
        has_news = is_training and self.curves.add(step, loss, norm, rate)
        if not is_training and rate is not None:
            self.curves.add_rate(step, rate)
        if point.rollbacks is not None:
            if point.rollbacks > self._rollbacks:
                self.guards.rolled_back(step)
                self.curves.rolled_back(self._restored.get(step))
            self._rollbacks = point.rollbacks
        if point.eval_loss is not None:
            self.curves.add_evaluation(step, point.eval_loss)
        if has_news or point.eval_loss is not None:
            self.note_findings(step)

    def outcomes(self) -> dict[str, Outcome]:
        reason, guards = self._state.why_loss_is_no_measure, self.guards
        return {
            "nonfinite": Outcome("passed"),
            **guard_outcomes(guards.detector, guards.reward, reason),
            **self.curves.outcomes(reason),
        }

    def note_findings(self, step: int) -> None:
        for name, outcome in self.curves.outcomes(self._state.why_loss_is_no_measure).items():
            if outcome.state == "open":
                self.findings.setdefault(name, Finding(step, name, outcome.text))

    def _take(self, clue: Clue | None) -> None:
        if clue:
            self._state.objective, self._state.objective_reason = clue
            self._first_losses = None


def _health(
    curve: Curve | None,
    alarms: list[Alarm],
    findings: dict[str, Finding],
    checks: dict[str, Outcome],
) -> Health:
    points = curve.points[::-1] if curve else []
    for field in ("loss", "eval_loss"):
        values = (getattr(each, field) for each in points)
        if is_nonfinite(next((each for each in values if each is not None), None)):
            return "failed"
    # Hugging Face logs a NaN loss as 0, so only the norms show that it has not ended.
    norms = [each.grad_norm for each in points if each.grad_norm is not None][:3]
    if len(norms) == 3 and all(map(is_nonfinite, norms)):
        return "failed"
    if any(each.state == "open" for each in checks.values()):
        return "attention"
    return "recovered" if alarms or findings else "healthy"
