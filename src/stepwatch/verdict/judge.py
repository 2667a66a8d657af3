"""Whether a run is healthy, what went wrong, what was done about it, and what to do next."""

import bisect
import functools
import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from stepwatch.api.health import Outcome
from stepwatch.api.metrics import EVAL_LOSS
from stepwatch.api.records import ENDING_ACTIONS, Incident
from stepwatch.api.update import is_nonfinite
from stepwatch.diagnosis.causes import cause_sentence
from stepwatch.run_folder import layout
from stepwatch.sinks.formatting import duration, moment
from stepwatch.utils.messages import counted
from stepwatch.verdict.glance import KILL_ADVICE, Glance, is_on_this_machine
from stepwatch.verdict.history import Line, time_of
from stepwatch.verdict.incidents import FINDING, Group, inferred, sentences, steps_of, title_of
from stepwatch.verdict.resumes import how_to_resume, how_verified

Health = Literal["healthy", "recovered", "attention", "failed"]
HEALTHS: tuple[Health, ...] = get_args(Health)
"""From best to worst."""

_RECOVERY_ACTIONS = ("skip", "rollback", "rebase", "fallback", "repair")
# A later launch resolves these causes.
_RESOLVED_BY_RESTART = ("preemption", "hang", "restarts", "crash", "oom", "callback")
_ACTION_TEXT = {
    "rebase": "Found the rollback needless",
    "fallback": "Resumed from an earlier checkpoint",
    "repair": "Gave all ranks the weights of the majority",
    "stop": "Stopped the run",
    "abort": "Ended the job",
    "requeue": "Requeued the job",
}
_STATES = {
    "running": "Running, at step {step}",
    "stalled": "Stalled at step {step}",
    "dead": "Died at step {step}",
    "finished": "Finished at step {step}",
    "stopped": "Stopped at step {step}",
    "preempted": "Preempted at step {step}",
    "interrupted": "Interrupted at step {step}",
    "crashed": "Crashed after step {step}",
}
_ENDINGS: dict[Health, str] = {
    "healthy": ", and healthy.",
    "recovered": ", and healthy after some trouble.",
    "attention": ", but it needs attention.",
    "failed": ", and not healthy.",
}
_DATA_BOUND = 0.3


Lead = Incident | Literal["launches", "time"]


class Item(str):
    """A line of the verdict, with the incidents or the part of the report that it rests on."""

    leads: tuple[Lead, ...]

    def __new__(cls, text: str, *leads: Lead) -> "Item":
        item = super().__new__(cls, text)
        item.leads = leads
        return item


class Verdict(NamedTuple):
    state: str
    health: Health
    headline: str
    went_wrong: list[Item]
    did: list[Item]
    next: list[Item]
    findings: list[dict[str, Any]]
    """The `step`, the `check` and whether it is still `open`."""
    checked: list[str]
    not_checked: dict[str, str]
    """The reason, by check."""


def judge(run: Glance) -> Verdict:
    return _Judge(run).verdict()


def worst(*healths: Health) -> Health:
    return max(healths, key=HEALTHS.index)


def checked_and_not(checks: Mapping[str, Outcome]) -> tuple[list[str], dict[str, str]]:
    made = [name for name, each in checks.items() if each.state in ("passed", "open")]
    others = {k: each.text or "it is switched off" for k, each in checks.items() if k not in made}
    return sorted(made), dict(sorted(others.items()))


class _Judge:
    def __init__(self, run: Glance) -> None:
        self._run = run
        self._health: Health = "healthy"
        self._wrong: list[Item] = []
        self._did: list[Item] = []
        self._next: list[Item] = []
        self._reasons: set[str] = set()

    def verdict(self) -> Verdict:
        run = self._run
        self._judge_state()
        self._judge_loss()
        groups = sorted(run.incidents.groups, key=self._is_open, reverse=True)
        for group in itertools.filterfalse(self._only_explains, groups):
            self._judge_incidents(group)
        notes = (each.latest for each in filter(self._only_explains, groups))
        self._wrong += [Item(sentences(each)[0], each) for each in notes]
        self._judge_checks()
        self._judge_restarts()
        if run.state in ("dead", "crashed", "preempted", "interrupted"):
            self._next.append(Item(how_to_resume(run), "launches"))
        self._judge_speed()
        headline = _STATES.get(run.state, "At step {step}").format(step=f"{run.step:,}")
        if run.state == "dead" and (ending := run.incidents.ending) and ending.kind == "hang":
            headline = f"Hung in step {ending.step:,}, and was ended."
        elif not run.tail and not run.step:
            headline = f"{headline.partition(' ')[0].rstrip(',')} with no step recorded."
        elif run.state in ("running", "finished", "stopped", "unknown"):
            headline += _ENDINGS[self._health]
        else:
            headline += "."
        lists = (list(dict.fromkeys(each)) for each in (self._wrong, self._did, self._next))
        went_wrong, did, next_steps = lists
        checked, not_checked = checked_and_not(run.checks)
        if not run.checks.keys() & {"blow_up", "no_gradient"}:
            not_checked["HealthCheck"] = "it did not run"
        findings = [
            {
                "step": g.kept[0].step,
                "check": g.cause.removeprefix(FINDING),
                "open": self._is_open(g),
            }
            for g in run.incidents.groups
            if g.cause.startswith(FINDING)
        ]
        return Verdict(
            run.state,
            self._health,
            headline,
            went_wrong,
            did,
            next_steps,
            findings,
            checked,
            not_checked,
        )

    def _worsen(self, health: Health) -> None:
        self._health = worst(self._health, health)

    def _infer(self, kind: str, what: str, advice: str = "", row: Line | None = None) -> None:
        """Report trouble that has no incident. By default, it is placed at the latest step."""
        step, at = (row["step"], time_of(row)) if row else (self._run.step, self._run.last_time)
        incident = inferred(kind, step, at, f"{what} {advice}".strip())
        self._wrong.append(Item(what, incident))
        self._next += [Item(advice, incident)] * bool(advice)

    def _judge_state(self) -> None:
        run, start = self._run, self._run.start
        silence = duration(run.silent_s)
        where = f"{start.get('hostname')}, process {start.get('pid')}"
        ending = run.incidents.ending
        if run.state == "dead" and not (ending and ending.action == "abort"):
            self._worsen("failed")
            kill = run.kill_of(start, None)
            what = "The process is gone"
            if not is_on_this_machine(start):
                what = f"The job ({where}) has been silent for {silence}"
            last = f"Its last record is of step {kill.step:,}, at {moment(kill.time)}"
            self._wrong.append(Item(f"{what}. {last}.", kill))
            self._next.append(Item(KILL_ADVICE, kill))
        elif run.state == "stalled":
            self._worsen("attention")
            what = f"The job is alive, but has not completed a step for {silence}."
            self._infer(
                "stall", what, f"Look at {where}. HangWatchdog() would find and end a hang."
            )
        elif run.state == "crashed":
            self._worsen("failed")
            if not ending:
                self._infer("crash", f"The run ended with {start.get('reason')}")
        elif run.state in ("preempted", "interrupted"):
            self._worsen("attention")
            if run.state == "interrupted":
                self._infer("interruption", f"The run was interrupted by {start.get('reason')}")
        elif run.state == "finished" and not (run.tail or run.step):
            self._worsen("attention")
            self._infer("idle", "The run ended before any update was seen, so nothing was checked.")
        elif run.state == "stopped" and not ending:
            self._did.append(Item(f"Stopped the run: {start.get('reason')}", "launches"))

    def _judge_loss(self) -> None:
        run = self._run
        newest = next((row for row in run.tail if "train/loss" in row), {})
        loss, score = run.latest("train/loss"), run.latest(EVAL_LOSS)
        is_undone = any(at == newest.get("step") for _, at, _ in run.incidents.undone)
        is_ruined = is_nonfinite(loss) and not (newest.get("guard/skipped") or is_undone)
        # Where HealthCheck ran, `blow_up` has judged this.
        levels = run.loss_levels() if run.is_supervised and "blow_up" not in run.checks else None
        if is_ruined or is_nonfinite(score):
            self._worsen("failed")
            first = run.onset_of_nonfinite("train/loss" if is_ruined else EVAL_LOSS)
            what = "The loss" if is_ruined else "The evaluation loss"
            advice = "Resume from an earlier checkpoint, with NonFiniteGuard() on."
            if not is_ruined and "nonfinite" in run.checks:
                advice = "Check the evaluation's data and code, and then the weights."
            self._infer(
                "ruin",
                f"{what} is not finite since step {first['step']:,}, so the weights may be ruined.",
                advice,
                first,
            )
        elif levels and levels[1] > 2 * levels[0] > 0:
            self._worsen("attention")
            self._infer(
                "rise",
                f"The loss is {levels[1]:.4g}, but was at most {levels[0]:.4g} in the first steps.",
                "Lower the learning rate, or check the data.",
            )

    def _is_open(self, group: Group) -> bool:
        """Return whether these incidents still need the user's attention."""
        if group.cause in ("resume", "corruption"):
            return True
        if group.cause == "lost_rank":  # Any other cause comes before it.
            return False
        if group.action == "warn" and (group.cause == "divergence" or FINDING in group.cause):
            check = self._run.checks.get(group.cause.removeprefix(FINDING))
            return check is None or check.state not in ("passed", "ignored")
        if group.action in _RECOVERY_ACTIONS or (group.cause == "spike" and group.action == "warn"):
            return False
        if (group.cause, group.action) == ("checkpoint", "continue"):
            # A finished run has saved at its last step, or has an incident there.
            last = max(steps_of(group.latest))
            return self._run.state != "finished" or last >= self._run.step
        is_earlier = group.latest.time < self._run.start.get("time", 0)
        return not (
            is_earlier and (group.action in ENDING_ACTIONS or group.cause in _RESOLVED_BY_RESTART)
        )

    def _only_explains(self, group: Group) -> bool:
        """Return whether these incidents only name the module behind a NaN that a guard handled."""
        handled = {
            each.step
            for other in self._run.incidents.groups
            if other.cause == "nonfinite" and other.action != "none"
            for each in other.kept
        }
        is_note = (group.cause, group.action) == ("nonfinite", "none")
        return is_note and all(each.step in handled for each in group.kept)

    def _judge_incidents(self, group: Group) -> None:
        if group.cause == "settings":  # The user has asked for it.
            self._did.append(Item(sentences(group.latest)[0], group.latest))
            return
        if group.cause == "lost_rank":
            self._judge_lost_rank(group)
            return
        latest, is_open = group.origin or group.latest, self._is_open(group)
        listed = [group.origin] if group.origin else group.kept
        steps = list(dict.fromkeys(f"{each.step:,}" for each in listed))
        where = f"step{'s' * (len(steps) > 1)} {' and '.join(steps)}"
        if len(steps) > 2 or any(each.evidence.get("repeats") for each in listed):
            more = counted(group.steps_affected - 1, "more step")
            where = f"step {steps[0]} and {more}, last at {max(steps_of(latest)):,}"
        if group.origin and group.action == "raise" and self._run.start.get("world_size", 1) > 1:
            where += f", first on rank {latest.rank}"
        leads = _first_and_last(listed)
        if is_open:
            is_fatal = group.action in ENDING_ACTIONS and group.cause != "preemption"
            is_fatal |= group.cause == f"{FINDING}nonfinite_weights"
            self._worsen("failed" if is_fatal else "attention")
            parts = sentences(latest)
            self._wrong.append(Item(f"{title_of(group.cause)}, at {where}. {parts[0]}", *leads))
            if group.cause == "crash":
                advice = "Fix the cause. `stepwatch explain` shows the traceback."
                self._next.append(Item(advice, latest))
            elif len(parts) > 1 and group.cause != "preemption":
                self._next.append(Item(parts[-1], latest))
        else:
            self._worsen("recovered")
            if group.cause not in ("rollback", "majority"):  # Another incident tells the cause.
                has_ended = " It has ended." * (group.action == "warn" and group.cause != "spike")
                self._wrong.append(Item(f"{title_of(group.cause)}, at {where}.{has_ended}", *leads))
        self._note_causes(group)
        self._note_action(group)

    def _judge_lost_rank(self, group: Group) -> None:
        """The ranks that are left fail too. That is news only if no rank has recorded a cause."""
        run = self._run
        launch_at = functools.partial(bisect.bisect, [each["time"] for each in run.starts])
        others = (e for e in run.incidents.groups if e is not group and e.action in ENDING_ACTIONS)
        explained = {launch_at(each.time) for other in others for each in other.kept}
        explained |= {
            n for n, each in enumerate(run.starts, 1) if each.get("status") == "interrupted"
        }
        unexplained = [each for each in group.kept if launch_at(each.time) not in explained]
        if not unexplained:
            return
        lost = max(unexplained, key=lambda each: (launch_at(each.time), -each.time))
        is_open = lost.time >= run.start.get("time", 0)
        self._worsen("failed" if is_open else "recovered")
        text = (
            f"Rank {lost.rank} lost its connection to another rank, at step {lost.step:,}. "
            "No rank recorded an error of its own, so one was probably killed, or left early."
        )
        self._wrong.append(Item(text, lost))
        self._next += [Item(KILL_ADVICE, lost)] * is_open

    def _note_causes(self, group: Group) -> None:
        for incident in group.diagnosed:
            cause, because = (str(incident.evidence[key])[:500] for key in ("cause", "because"))
            if because not in self._reasons:
                self._reasons.add(because)
                text = f"Step {incident.step:,}: {cause_sentence(cause, because)}"
                alike = [each for each in group.kept if each.evidence.get("cause") == cause]
                others = (each for each in alike if each.step != incident.step)
                if earlier := [each for each in others if each.evidence.get("because") != because]:
                    text += " Earlier incidents have other causes of this kind."
                self._wrong.append(Item(text, incident, *earlier[:1]))
            advice = str(incident.evidence.get("advice", ""))[:500]
            if not any(advice.removesuffix(".") in each for each in self._next) and advice:
                self._next.append(Item(advice, incident))

    def _judge_checks(self) -> None:
        """A callback may record an open check without reporting an incident."""
        reported = {group.cause.removeprefix(FINDING) for group in self._run.incidents.groups}
        for name, outcome in self._run.checks.items():
            if outcome.state == "open" and name not in reported:
                self._worsen("attention")
                self._infer("check", f"The check {name} has found a fault.")

    def _note_action(self, group: Group) -> None:
        latest, did = group.latest, []
        restored = latest.evidence.get("restored_step")
        if group.action == "skip":
            kind = {"nonfinite": "non-finite ", "spike": "spiking "}.get(group.cause, "")
            text = f"Skipped {counted(group.steps_affected, f'{kind}step')}."
            self._did.append(Item(text, *_first_and_last(group.kept)))
        elif group.action == "rerun":
            did.append(f"Replaced {counted(group.count, 'corrupt result')} with a rerun's.")
        elif group.cause == "rollback" and type(restored) is int:
            times = f" {group.count} times, last" if group.count > 1 else ""
            did.append(f"Rolled back{times} from step {latest.step:,} to {restored:,}.")
        if type(returned := latest.evidence.get("returned_to_step")) is int:
            did.append(f"Undid a rollback, and returned to the state of step {returned:,}.")
        elif group.action in _ACTION_TEXT and group.cause != "resume":
            did.append(f"{_ACTION_TEXT[group.action]} at step {max(steps_of(latest)):,}.")
        self._did += [Item(text, latest) for text in did]

    def _judge_restarts(self) -> None:
        run, did = self._run, []
        if (earlier := run.folder / layout.EARLIER).is_dir() and any(earlier.iterdir()):
            did.append(f"Moved the previous run's records to {layout.EARLIER}/.")
        cut_off = ("running", "crashed", "preempted", "interrupted")
        pairs = itertools.pairwise(run.starts)
        restarts = [new for old, new in pairs if old.get("status") in cut_off]
        killed = [(start, following) for start, following in run.killed_launches() if following]
        if count := len(killed):
            kill = run.kill_of(*killed[-1])
            times = f" {count:,} times, last" if count > 1 else ""
            text = f"The job was killed{times} after step {kill.step:,}, at {moment(kill.time)}."
            self._wrong.append(Item(text, kill))
        if restarts:
            self._worsen("recovered")
            times = f" {len(restarts)} times, last" if len(restarts) > 1 else ""
            did.append(f"Resumed{times} from step {restarts[-1]['step']:,}.")
        trained = [each for each in run.starts if each.get("end_step") != each["step"]]
        checks = [each["resume"] for each in trained if isinstance(each.get("resume"), dict)]
        if checks and (verified := how_verified(checks)):
            did.append(verified)
        self._did += [Item(text, "launches") for text in did]

    def _judge_speed(self) -> None:
        waits, steps = (self._run.recent(f"speed/{each}_s") for each in ("data_wait", "step"))
        is_reported = any(group.cause == "starvation" for group in self._run.incidents.groups)
        if not is_reported and len(waits) >= 50 and sum(waits) > _DATA_BOUND * sum(steps) > 0:
            share = sum(waits) / sum(steps)
            advice = f"Waiting for data takes {share:.0%} of a step. Add loader workers."
            self._next.append(Item(advice, "time"))


def _first_and_last(incidents: list[Incident]) -> list[Incident]:
    first, last = incidents[0], incidents[-1]
    return [first] if first.step == last.step else [first, last]
