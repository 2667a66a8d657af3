"""Turns bad steps into few incidents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwatch.api.run import Run
from stepwatch.utils.messages import some

_MAX_LENGTH = 20
_ALWAYS_TOLD = 5
_FORGET_AFTER_STEPS = 1000
_MAX_STEPS_LISTED = 100


class Finding(NamedTuple):
    """What was wrong with a step, and what the user can do."""

    verdict: str
    advice: str
    evidence: Mapping[str, Any]
    rank: int = 0


@dataclass
class _Episode:
    first: int
    last: int
    finding: Finding


class Episodes:
    """Bad steps in a row are one episode, written when it ends.

    After the first few, only the 20th, the 80th and so on get an incident, which counts the others.
    Every rank keeps the same books, and rank 0 writes.
    """

    def __init__(self, kind: str, action: str) -> None:
        self._kind = kind
        self._action = action
        self._open: _Episode | None = None
        self._untold: _Episode | None = None
        self._count = self._last_step = self._folded = 0
        self._next_told = 1
        self._folded_steps: list[int] = []

    def add(self, run: Run, examine: Callable[[], Finding]) -> None:
        """This step is bad. Only an episode's first is examined."""
        if self._open and run.step - self._open.first >= _MAX_LENGTH:
            self.end(run)
        if self._open:
            self._open.last = run.step
        else:
            self._open = _Episode(run.step, run.step, examine())

    def end(self, run: Run) -> None:
        """This step is good."""
        episode, self._open = self._open, None
        if episode is None:
            return
        if episode.first - self._last_step > _FORGET_AFTER_STEPS:
            self._count, self._next_told = 0, 1
        self._count, self._last_step = self._count + 1, episode.last
        if self._count < self._next_told:
            self._fold_untold()
            self._untold = episode
        else:
            self._next_told = self._count + 1 if self._count < _ALWAYS_TOLD else 4 * self._count
            self._tell(run, episode, self._action, episode.finding.advice)

    def escalate(self, run: Run, action: str, advice: str) -> str:
        """End the open episode with a stronger action. Returns the message."""
        episode, self._open = self._open, None
        assert episode is not None
        return self._tell(run, episode, action, advice)

    def close(self, run: Run) -> None:
        self.end(run)
        episode, self._untold = self._untold, None
        if episode:
            self._tell(run, episode, self._action, episode.finding.advice)

    def _fold_untold(self) -> None:
        episode, self._untold = self._untold, None
        if episode:
            self._folded += episode.last - episode.first + 1
            self._folded_steps += range(episode.first, episode.last + 1)
            del self._folded_steps[_MAX_STEPS_LISTED:]

    def _tell(self, run: Run, episode: _Episode, action: str, advice: str) -> str:
        self._fold_untold()
        first, last, finding = episode.first, episode.last, episode.finding
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        outcome = f"Skipped {steps}" if self._action == "skip" else f"Did not skip {steps}"
        message = f"{outcome}: {'' if first == last else 'in the first, '}{finding.verdict}."
        evidence = {**finding.evidence, "steps": list(range(first, last + 1))}
        if self._folded:
            message += f" It happened in {self._folded} more steps since {self._folded_steps[0]}."
            evidence |= {"repeats": self._folded, "repeated_steps": self._folded_steps}
            self._folded, self._folded_steps = 0, []
        message += f" {advice}"
        if run.rank == 0:
            run.report(
                self._kind, message, action=action, evidence=evidence, step=first, rank=finding.rank
            )
        return message


def on_ranks(ranks: Sequence[int], world_size: int) -> str:
    """With a leading space, or empty where there is only one rank."""
    if world_size == 1:
        return ""
    if len(ranks) == world_size:
        return " on every rank"
    return f" on rank{'s' * (len(ranks) > 1)} {some(ranks)}"


def marked_suspect(locations: Sequence[str]) -> str:
    names = [location.rpartition("/")[2] for location in locations]
    return f" A resume passes over the suspect checkpoints: {some(names)}." if names else ""
