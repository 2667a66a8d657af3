"""Tensors of any framework, and how to read them without stalling the device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""A tensor of the trainer's framework. Reading one that is on a device stalls the step."""

Scalar: TypeAlias = Any
"""A number, or an `Array` with one element."""


class Arrays(Protocol):
    """Copies tensors to the CPU without stalling the device. This is `run.host.arrays`."""

    def is_array(self, value: object) -> bool:
        """Return whether a value is a tensor of the trainer's framework.

        Args:
            value: Any object.
        """

    def hold(self, value: Array) -> Array:
        """Return a flat copy of a tensor, detached from autograd and safe from later changes.

        Args:
            value: The tensor. A sharded one is gathered, so all ranks must then call this.
        """

    def hold_scalar(self, value: Array) -> Scalar:
        """Return the number in a tensor if reading it waits for no device, and else `hold` it.

        Args:
            value: A tensor with one element.
        """

    def fetch(self, held: Sequence[Array]) -> Callable[[], list[float]]:
        """Start copying tensors to the CPU, without waiting for the device.

        Args:
            held: Tensors that `hold` returned.

        Returns:
            A function that waits for the copy, and returns all elements as one list of floats.
        """

    def copy(self, batch: Any) -> Any:
        """Return a copy of a batch on the CPU, which later changes in place do not reach.

        Args:
            batch: Any nested containers of tensors.
        """

    def save(self, value: Any, path: Path) -> None:
        """Write tensors to a file, in the framework's own format.

        Args:
            value: A batch, or any nested containers of tensors. In MindSpore, a list of dicts of
                tensors.
            path: The file to write.
        """
