"""The base of the checks that look at a live run."""

from collections.abc import Mapping
from typing import Any, ClassVar

from stepwatch.api.health import Outcome
from stepwatch.api.probe import Probe
from stepwatch.api.run import Run

PASSED = Outcome("passed")
TOO_SHORT = Outcome("unchecked", "the run has too few steps")
FIRST_STEPS, LOOK_EVERY, STEPS_BEFORE_LOOK = 64, 128, 8
MAX_LISTED = 100


def unchecked(reason: str) -> Outcome:
    return Outcome("unchecked", reason)


def fault(text: str, **evidence: Any) -> Outcome:
    """The first sentence of `text` says what is wrong, and the last how to mend it."""
    return Outcome("open", text, evidence)


def steps_until_look(count: int) -> int:
    """A launch is looked at in its steps 1, 2, 4 and so on, and then at a fixed interval."""
    return -count % LOOK_EVERY if count > LOOK_EVERY else (1 << (count - 1).bit_length()) - count


def is_rare_look(count: int) -> bool:
    """For checks whose fault seldom begins in mid-run: the first looks, and then every fourth."""
    return count <= LOOK_EVERY or count % (4 * LOOK_EVERY) == 0


def is_sampled(count: int) -> bool:
    """The first steps, those just before a look, and ever fewer of the others."""
    interval = 1 if count <= FIRST_STEPS else 4 if count <= 8 * LOOK_EVERY else 16
    return count % interval == 0 or steps_until_look(count) < STEPS_BEFORE_LOOK


class Check:
    """One check in one launch, on one rank. `count` is the launch's steps, with the current one.

    Only `compare` may use a collective.
    """

    name: ClassVar[str]
    is_per_optimizer: ClassVar[bool] = False
    """If optimizers step in turn, each gets its own instance, whose `count` is its own turns."""

    def __init__(self, run: Run, probe: Probe) -> None:
        self.run = run
        self.probe = probe
        self.outcome = TOO_SHORT
        self.optimizer: int | None = None

    def why_impossible(self) -> str | None:
        """Return why this set-up does not allow the check."""
        return None

    def training_starts(self) -> None:
        pass

    def step_starts(self, count: int) -> None:
        pass

    def batch_starts(self, count: int, batch: Any) -> None:
        pass

    def measure(self, count: int) -> None:
        """Called before an update. Like the two above, only in steps that `is_sampled` selects."""

    def look(self, count: int) -> None:
        """Called before a few updates."""

    def evaluation_starts(self) -> None:
        pass

    def evaluation_ends(self) -> None:
        pass

    def weights_restored(self) -> None:
        pass

    def finish(self, count: int) -> None:
        """The run has ended, so say what can be said."""

    def close(self) -> None:
        pass

    def share(self) -> Any:
        """Return a JSON value for `compare`, after a look."""

    def compare(self, by_rank: Mapping[int, Any]) -> None:
        """Take what the ranks have shared. A rank that shared `None` is missing."""
