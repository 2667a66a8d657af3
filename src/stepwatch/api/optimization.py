"""What goes into an update: the gradients' norms, the learning rates and the precision."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from stepwatch.api.arrays import Array, Scalar


class Statistic(NamedTuple):
    """One measurement for each parameter or module, and for the whole model.

    Attributes:
        names: The names of the parameters or modules that were measured.
        values: A tensor with one value for each name.
        total: The value for the whole model, or `None` if the measurement has no total.
    """

    names: tuple[str, ...]
    values: Array
    total: Scalar


class Statistics(Protocol):
    """Measures the gradients, once per step however many callbacks ask.

    This is `run.host.statistics`. Callbacks read the measurements through `run.statistic()`.

    Attributes:
        clip_norm: The norm that the trainer clips to. It is infinite if the trainer does not clip,
            and `None` if it is unknown.
        edited_norm: The total norm just before clipping, if a hook may have changed the gradients
            since they were measured. Otherwise `None`.
    """

    clip_norm: float | None
    edited_norm: Scalar | None

    @property
    def pays_for_clipping(self) -> bool:
        """Whether clipping reuses the norm from `begin`, whose time then is not overhead."""

    def begin(self) -> Array | None:
        """Start measuring this step's gradients, which are now final. Only the engine calls this.

        Returns:
            For sharded gradients, the partial results that the ranks must add up. Otherwise `None`.
        """

    def combine(self, sums: Sequence[float]) -> None:
        """Finish measuring sharded gradients. Only the engine calls this.

        Args:
            sums: The sum over all ranks of what `begin` returned.
        """

    def get(self, name: str) -> Statistic | None:
        """Return a measurement of this step's gradients, or `None` if there are no gradients.

        In a callback, use `run.statistic()`, which checks that the gradients are ready.

        Args:
            name: `"grad_norm"`.
        """


class LearningRates(Protocol):
    """Reads and scales the learning rates. This is `run.host.learning_rates`."""

    def current(self) -> Sequence[Scalar | None]:
        """Return the learning rate of each parameter group of each optimizer, after `scale`.

        The entry of a group that has no learning rate is `None`.
        """

    def self_computed(self) -> Mapping[int, Scalar | None]:
        """Return the groups whose optimizer works out a rate of its own, as Prodigy does.

        Each group's number maps to the rate of its latest update, or to `None` if that is unknown.
        """

    def scale(self, factor: float) -> None:
        """Multiply the scheduler's learning rates by a factor, in all later updates.

        Call it on all ranks with the same factor. The scheduler does not see the factor.

        Args:
            factor: A finite number, 0 or more. It replaces any earlier factor.
        """


class Precision(Protocol):
    """Reads and switches off mixed precision. This is `run.host.precision`."""

    @property
    def scales_loss(self) -> bool:
        """Whether a loss scaler is active, as in fp16 training."""

    def loss_scale(self) -> float:
        """Return the current loss scale, or 1 without a scaler. This waits for the device."""

    def held_back(self) -> Scalar:
        """Return how many optimizers the scaler will not step, if a gradient has overflowed.

        Only the engine calls this. Callbacks read `run.update.vitals.held_back`.
        """

    def compute_dtype(self) -> str | None:
        """Return the dtype that the forward pass computes in, such as `bfloat16`.

        If the trainer does not state the dtype, this returns `None` until it has seen a forward
        pass.
        """

    def switch_off(self) -> bool:
        """Turn off autocast and the loss scaler. Call it between updates, on all ranks.

        Returns:
            False if the model still computes in half precision, because its weights are half
            precision too.
        """

    def before_forward(self, look: Callable[[], None]) -> None:
        """Have a function called before each forward pass, until `switch_off` is called.

        Args:
            look: Takes no arguments, and may call `switch_off`. It can be called several times in
                one forward pass.
        """
