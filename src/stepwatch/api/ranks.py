"""The processes of a run, and the collectives between them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from stepwatch.api.arrays import Array, Scalar

T = TypeVar("T")


class Ranks(Protocol):
    """The processes of one run, and collectives over them. This is `run.ranks`.

    Attributes:
        rank: This process's rank.
        local_rank: This process's rank on its node.
        world_size: The number of ranks.
        data_parallel_size: How many ranks see different data.
    """

    rank: int
    local_rank: int
    world_size: int
    data_parallel_size: int

    @property
    def is_connected(self) -> bool:
        """False once the process group has been destroyed, after which collectives fail."""

    def sum(
        self, numbers: Sequence[float], held: Sequence[Array] = (), own: Sequence[Scalar] = ()
    ) -> list[float]:
        """Add up values over the ranks in one collective. All must call it, with equal sizes.

        It waits for the device. The sums have float64's precision in torch, and float32's in
        MindSpore.

        Args:
            numbers: Floats to add up.
            held: Tensors from `Arrays.hold`, to add up element by element. A float may stand for
                a tensor of one element.
            own: Numbers or one-element tensors that every rank should get without adding them up.

        Returns:
            One flat list, with the sums of `numbers`, then the sums of `held`, then each rank's
            `own` in rank order.
        """

    def start_sum(
        self, numbers: Sequence[float], held: Sequence[Array] = (), own: Sequence[Scalar] = ()
    ) -> tuple[Array, Callable[[], list[float]]]:
        """Like `sum`, but without waiting for the device.

        Args:
            numbers: As in `sum`.
            held: As in `sum`.
            own: As in `sum`.

        Returns:
            The result as a tensor, and a function that waits for it and returns it as a list.
        """

    def start_max(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        """Start taking each number's maximum over the ranks. All must call it, with equal sizes.

        Args:
            numbers: Floats that are not NaN.

        Returns:
            A function that waits for the maxima. Call it before the next `start_max`.
        """

    def collectives_begun(self) -> int:
        """Return how many collectives this rank has begun. Any thread may call this.

        In torch, this counts all collectives of the default process group. In MindSpore, it counts
        only stepwatch's.
        """

    def gather(self, message: Any) -> dict[int, Any]:
        """Send a value to all ranks, and return the values of all, by rank. All ranks must call it.

        Args:
            message: A JSON value. A rank that passes `None` is missing from the result.
        """

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Call a function on rank 0, and give all ranks its result or error. All must call this.

        Args:
            action: Takes no arguments and returns a JSON value.
        """

    def barrier(self) -> None:
        """Wait until all ranks have called this."""
