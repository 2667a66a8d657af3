"""Running a step again. Callbacks reach this as `run.host.reruns`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Attempt(NamedTuple):
    """What one attempt at a step has computed on this rank.

    Attributes:
        names: The parameters that have a gradient.
        sums: The sum of each reduced gradient, in float64.
        norms: The norm of each reduced gradient, in float64.
        own_sums: The sums of this rank's gradients before the reduction, in the order in which
            they were computed. Empty on one rank, and for sharded parameters.
        reductions: How often each sum, mean or loss function occurs in the losses' autograd graphs.
    """

    names: list[str]
    sums: list[float]
    norms: list[float]
    own_sums: list[float]
    reductions: dict[str, int]


class Reruns(Protocol):
    """Repeats a step's forward and backward passes, before the update."""

    def start(self) -> None:
        """Keep each step's batches and generator states from now on. Call it in `on_start`."""

    def expect(self, is_scheduled: bool) -> None:
        """Say whether the coming step will be run again. `own_sums` are then more exact.

        Args:
            is_scheduled: True if it will be.
        """

    def why_impossible(self) -> str | None:
        """Return why this rank cannot run the current step again, or `None` if it can."""

    def attempt(self) -> Attempt:
        """Return what the current attempt has computed. Call it in `on_attempt`."""

    def watch_generators(self) -> Callable[[], bool]:
        """Return a function that says whether any random generator has moved since this call.

        Call both right after an attempt. It searches the whole process, and so is slow.
        """

    def request(self) -> None:
        """Discard this attempt, and run the step again. Call it in `on_attempt`, on all ranks."""

    def copy_replicas_from(self, rank: int) -> bool:
        """Give all ranks one rank's weights and optimizer state. Call it on all, between steps.

        Args:
            rank: The rank to copy from.

        Returns:
            False, with nothing changed, unless one DDP wrapper over all ranks holds every
            trainable parameter.
        """
