"""What `HealthCheck` reads from a model. Callbacks reach it as `run.host.probe`."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol


class Weight(NamedTuple):
    """A trainable parameter of the model.

    Attributes:
        size: The number of elements on this rank.
        dtype: Its type, such as `bfloat16`.
        is_matrix: Whether it has more than one dimension.
        group: Its index in `learning_rates.current()`, or `None` if no optimizer has it.
        has_gradient: Whether it has a gradient now.
    """

    size: int
    dtype: str
    is_matrix: bool
    group: int | None
    has_gradient: bool


class WeightSample(NamedTuple):
    """A few hundred elements of a parameter, from the same places every time.

    Attributes:
        values: The elements, as a NumPy array.
        gradients: Their gradients, or `None` if the trainer does not show them.
    """

    values: Any
    gradients: Any


class Module(NamedTuple):
    """A module of the model.

    Attributes:
        is_training: Whether it is in train mode.
        depends_on_mode: Whether it is a dropout or batch norm that acts differently in eval mode.
        holds_a_list: Whether it only holds other modules, as a `ModuleList` or `ModuleDict` does.
    """

    is_training: bool
    depends_on_mode: bool
    holds_a_list: bool


class Probe(Protocol):
    """Looks at this rank's model and batches. This is `run.host.probe`.

    No method uses a collective or changes anything. Most wait for the device, so call them rarely.
    """

    @property
    def reduces_gradients(self) -> bool:
        """Whether a wrapper such as DDP is meant to keep the ranks' weights equal."""

    def weights(self) -> dict[str, Weight]:
        """Return the model's trainable parameters, by name."""

    def count_foreign_parameters(self) -> int:
        """Return how many of the optimizers' parameters are not in the model."""

    def sample_weights(self, names: Collection[str]) -> dict[str, WeightSample]:
        """Return a sample of some trainable parameters. Call it in `on_before_update`.

        Args:
            names: The parameters. Those that cannot be read, such as quantized ones, are ignored.
        """

    def nonfinite_weights(self) -> list[str]:
        """Return the trainable parameters that contain a NaN or an Inf."""

    def replica_checksums(self) -> dict[str, tuple[str, str]]:
        """Return a label and a checksum of every bit, for each parameter that has replicas.

        Ranks that return the same label for a parameter should have the same checksum.
        """

    def batch_checksum(self, batch: Any) -> Any:
        """Return a checksum as a number or a tensor, or `None` if the batch has too few values.

        Args:
            batch: A micro-batch. This does not wait for the device.
        """

    def modules(self) -> dict[str, Module]:
        """Return the model's modules by name. The root's name is empty."""

    def watch_calls(
        self, listener: Callable[[str, bool], None], names: Collection[str] | None = None
    ) -> Callable[[], None]:
        """Report forward passes outside compiled code, and return a function that stops this.

        Args:
            listener: Gets the module's name, and whether gradients are enabled.
            names: The modules to watch. By default the outermost ones that can be called.
        """

    def watch_clearing(self) -> Callable[[], bool | None]:
        """Watch a step's backward passes. Call it as the step starts.

        Returns:
            A function to call after the step. It returns whether a backward pass found the
            gradients cleared, or `None` if it saw no backward pass.
        """
