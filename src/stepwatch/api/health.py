"""What the guards tell each other, and the checkpoints, about the health of a run."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

from stepwatch.utils.errors import ConfigError, unknown

Objective: TypeAlias = Literal["supervised", "reinforcement", "adversarial"]
"""Only under `supervised` does a rising loss mean a worse model."""

TRUST_AFTER_STEPS = 20
"""Saved weights are trusted after this many healthy steps. Detecting a slow rise takes as long."""


def named_objective(name: str) -> Objective | None:
    """Check the name that a user gave. Return `None` for `auto`."""
    names = ("auto", *get_args(Objective))
    if name not in names:
        raise ConfigError(unknown("objective", name, names))
    return None if name == "auto" else cast(Objective, name)


class Outcome(NamedTuple):
    """What a check has found so far.

    Attributes:
        state: `passed`, `open` for a fault that persists, `unchecked`, or `ignored`.
        text: For a fault, what it is and how to mend it. For `unchecked`, the reason.
        evidence: The figures and names behind a fault, as JSON values.
    """

    state: Literal["passed", "open", "unchecked", "ignored"]
    text: str = ""
    evidence: Mapping[str, Any] = {}


class Drift(NamedTuple):
    """A difference between the ranks' weights.

    Attributes:
        agreed_at: The last step at which they were known to agree.
        ranks: The ranks that left the majority. Empty if there is no majority.
    """

    agreed_at: int
    ranks: list[int]


class Health:
    """The shared state of the guards. A callback must change it in the same way on every rank.

    Attributes:
        objective: `supervised`, `reinforcement` or `adversarial`. Unless the user has named it,
            it can change from `supervised` to another once the run gives itself away.
        objective_reason: Why the objective is not `supervised`.
        can_roll_back: Set by a callback that implements `on_rollback`, so that guards can request
            one.
        rollback_reason: The reason of the latest rollback request.
        loss_level: The median of the recent losses.
        restored_loss_level: The `loss_level` at the snapshot that the latest rollback restored.
        restored_step: The step of that snapshot.
        is_judging_rollback: Set by a guard that requests a rollback, until it knows whether the
            restored weights are better. Meanwhile `Rollback` keeps the state that it replaced.
        needless_rollbacks: How many rollbacks have proved no better. When a guard raises the count,
            `Rollback` returns to the state that it replaced.
        has_reached_goal: Set by a callback that stops the run because it is done, as a stopper
            does. A script with other settings then starts a new run instead of resuming this one.
        resumed_with: The settings that this launch has changed, as `{setting: [old, new]}`. Only
            rank 0 has them.
        resume_differs: What was found to differ from the saved run without such a change.
        drift: Set by `HealthCheck` when it finds that the ranks' weights differ.
    """

    objective: Objective = "supervised"
    objective_reason: str = ""
    can_roll_back: bool = False
    rollback_reason: str = ""
    loss_level: float | None = None
    restored_loss_level: float | None = None
    restored_step: int | None = None
    is_judging_rollback: bool = False
    needless_rollbacks: int = 0
    has_reached_goal: bool = False
    drift: Drift | None = None

    def __init__(self) -> None:
        self.resumed_with: Mapping[str, Any] = {}
        self.resume_differs: list[str] = []
        self._doubts: dict[int, int] = {}

    def doubt(self, guard: object, since: int | None) -> None:
        """Say whether a guard suspects trouble.

        While any guard does, `Rollback` takes no snapshot, and the newest checkpoint from before
        the trouble is not deleted.

        Args:
            guard: The calling callback.
            since: The first step of the trouble, or `None` to withdraw the doubt.
        """
        if since is None:
            self._doubts.pop(id(guard), None)
        else:
            self._doubts[id(guard)] = since

    @property
    def why_loss_is_no_measure(self) -> str | None:
        """Why a rising loss does not mean a worse model in this run, or `None` if it does."""
        if self.objective == "supervised":
            return None
        return f"the objective is {self.objective} ({self.objective_reason})"

    def clear_doubts(self) -> None:
        """Withdraw the doubts of all guards."""
        self._doubts.clear()

    @property
    def doubted_since(self) -> int | None:
        """The earliest step that any guard doubts, or `None`."""
        return min(self._doubts.values(), default=None)
