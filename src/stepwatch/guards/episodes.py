"""Groups bad steps into episodes, so that a guard does not flood the run with incidents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.api.run import Run
from stepwatch.api.update import Update
from stepwatch.diagnosis.recorder import Diagnosis
from stepwatch.utils.messages import some

_MAX_LENGTH = 20
_ALWAYS_REPORTED = 5
_RESET_AFTER_STEPS = 1000
_MAX_STEPS_LISTED = 100


class Finding(NamedTuple):
    """What was wrong with a step. `diagnose` takes the last step of its episode."""

    problem: str
    diagnose: Callable[[int], Diagnosis]
    evidence: Mapping[str, Any]
    rank: int = 0
    note: str = ""


@dataclass
class _Episode:
    first: int
    last: int
    finding: Finding
    diagnosis: Diagnosis | None = None
    updates: list[tuple[Update, int]] = field(default_factory=list)
    """Each step's record, and the number of its turn. Another guard may yet skip it."""

    def count_skipped(self) -> int:
        outcomes = (e.turns[turn] if turn < len(e.turns) else e for e, turn in self.updates)
        return sum(each.skipped for each in outcomes)

    def diagnosed(self) -> Diagnosis:
        """Call it as the episode ends, while its steps are still in the record."""
        self.diagnosis = self.diagnosis or self.finding.diagnose(self.last)
        return self.diagnosis


class Episodes:
    """Collects consecutive bad steps into one episode, and reports the episode when it ends.

    After the first five episodes, only the 20th, the 80th and so on get an incident, which also
    counts the steps of the unreported ones. All ranks keep the same state, and rank 0 reports.
    """

    def __init__(self, kind: str, action: str) -> None:
        self.optimizer: int | None = None
        """Whose turns these are, if optimizers step in turn."""
        self._kind = kind
        self._action = action
        self._open: _Episode | None = None
        self._unreported: _Episode | None = None
        self._count = self._last_step = self._repeats = 0
        self._next_reported = 1
        self._repeated_steps: list[int] = []

    def add(self, run: Run, examine: Callable[[], Finding]) -> None:
        """Record a bad step. `examine` is called only for the first step of an episode."""
        if self._open and run.step - self._open.first >= _MAX_LENGTH:
            self.end(run)
        if self._open:
            self._open.last = run.step
        else:
            self._open = _Episode(run.step, run.step, examine())
        self._open.updates.append((run.update, len(run.update.turns)))

    def end(self, run: Run) -> None:
        """Record a good step, which ends the open episode."""
        episode, self._open = self._open, None
        if episode is None:
            return
        if episode.first - self._last_step > _RESET_AFTER_STEPS:
            self._count, self._next_reported = 0, 1
        self._count, self._last_step = self._count + 1, episode.last
        if self._count < self._next_reported:
            self._count_as_repeat()
            self._unreported = episode
            episode.diagnosed()
        else:
            is_early = self._count < _ALWAYS_REPORTED
            self._next_reported = self._count + 1 if is_early else 4 * self._count
            self._report(run, episode, self._action)

    def escalate(self, run: Run, action: str, consequence: str) -> str:
        """Report the open episode with a stronger action, and return the incident's message."""
        episode, self._open = self._open, None
        assert episode is not None
        return self._report(run, episode, action, consequence)

    def close(self, run: Run) -> None:
        self.end(run)
        episode, self._unreported = self._unreported, None
        if episode:
            self._report(run, episode, self._action)

    def _count_as_repeat(self) -> None:
        episode, self._unreported = self._unreported, None
        if episode:
            self._repeats += episode.last - episode.first + 1
            self._repeated_steps += range(episode.first, episode.last + 1)
            del self._repeated_steps[_MAX_STEPS_LISTED:]

    def _report(self, run: Run, episode: _Episode, action: str, consequence: str = "") -> str:
        self._count_as_repeat()
        first, last, finding = episode.first, episode.last, episode.finding
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        if self.optimizer is not None:
            steps += f" for optimizer {self.optimizer}"
        outcome, skipped = f"Skipped {steps}", episode.count_skipped()
        if self._action != "skip" and skipped < len(episode.updates):
            outcome = f"Skipped only {skipped} of {steps}" if skipped else f"Did not skip {steps}"
        message = (
            f"{outcome}: {'' if first == last else 'in the first of them, '}{finding.problem}."
        )
        diagnosis, bad_steps = episode.diagnosed(), list(range(first, last + 1))
        evidence = {**diagnosis.evidence(), **finding.evidence, "steps": bad_steps}
        if self.optimizer is not None:
            evidence["optimizer"] = self.optimizer
        if self._repeats:
            since = self._repeated_steps[0]
            message += f" It happened in {self._repeats} other steps since step {since}."
            evidence |= {"repeats": self._repeats, "repeated_steps": self._repeated_steps}
            self._repeats, self._repeated_steps = 0, []
        parts = diagnosis.sentence(), finding.note, consequence, diagnosis.advice
        message = " ".join([message, *filter(None, parts)])
        rank = diagnosis.blame.suspects[0].rank if evidence.get("culprits") else finding.rank
        if run.rank == 0:
            run.report(self._kind, message, action=action, evidence=evidence, step=first, rank=rank)
        return message


class FoldedDivergences:
    """Reports the first divergence, the 4th, the 16th and so on, and the last. Rank 0 reports."""

    def __init__(self) -> None:
        self._count = self._reported = 0
        self._latest: tuple[int, str, Diagnosis, Mapping[str, Any]] | None = None

    def add(
        self, run: Run, problem: str, diagnosis: Diagnosis, evidence: Mapping[str, Any]
    ) -> None:
        self._count += 1
        self._latest = run.step, problem, diagnosis, evidence
        if self._count >= 4 * self._reported:
            self.close(run)

    def close(self, run: Run) -> None:
        latest, self._latest = self._latest, None
        if latest is None:
            return
        step, problem, diagnosis, evidence = latest
        repeats, self._reported = self._count - self._reported - 1, self._count
        advice = (
            f"With Rollback(), the run would have gone back to sound weights. {diagnosis.advice}"
        )
        if self._count > 1:
            evidence = {**evidence, "repeats": repeats}
            advice = (
                f"That makes {self._count} divergences. If the loss swings by design, as in "
                f"reinforcement learning or a GAN, say so with objective=. {advice}"
            )
        if run.rank == 0:
            message = f"Divergence: {problem}. {diagnosis.sentence()} {advice}"
            run.report("spike", message, action="warn", evidence=evidence, step=step)


def on_ranks(ranks: Sequence[int], world_size: int) -> str:
    """Return a phrase such as " on rank 3", or an empty string if the run has only one rank."""
    if world_size == 1:
        return ""
    if len(ranks) == world_size:
        return " on every rank"
    return f" on rank{'s' * (len(ranks) > 1)} {some(ranks)}"


def marked_suspect(locations: Sequence[str]) -> str:
    names = [location.rpartition("/")[2] for location in locations]
    return f" A resume will skip these suspect checkpoints: {some(names)}." if names else ""
