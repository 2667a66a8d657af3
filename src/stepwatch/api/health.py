"""What the guards tell each other, and the checkpoints, about the health of a run."""

TRUST_AFTER_STEPS = 20
"""Saved weights are trusted after this many healthy steps. Detecting a slow rise takes as long."""


class Health:
    """The shared state of the guards. A callback must change it in the same way on every rank.

    Attributes:
        can_roll_back: Set by a callback that implements `on_rollback`, so that guards can request
            one.
        rollback_reason: The reason of the latest rollback request.
        loss_level: The median of the recent losses.
        restored_loss_level: The `loss_level` at the snapshot that the latest rollback restored.
        needless_rollbacks: How many rollbacks did not lower the loss, which shows that the data was
            the cause.
        has_reached_goal: Set by a callback that stops the run because it is done, as a stopper
            does. A script with other settings then starts a new run instead of resuming this one.
    """

    can_roll_back: bool = False
    rollback_reason: str = ""
    loss_level: float | None = None
    restored_loss_level: float | None = None
    needless_rollbacks: int = 0
    has_reached_goal: bool = False

    def __init__(self) -> None:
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

    def clear_doubts(self) -> None:
        """Withdraw the doubts of all guards."""
        self._doubts.clear()

    @property
    def doubted_since(self) -> int | None:
        """The earliest step that any guard doubts, or `None`."""
        return min(self._doubts.values(), default=None)
