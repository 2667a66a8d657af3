"""One rank's device, and the work and time that a step takes on it."""

from collections.abc import Mapping
from typing import Protocol

from stepwatch.api.clock import Phase


class Device(Protocol):
    """The device that this rank trains on. This is `run.host.device`."""

    @property
    def name(self) -> str | None:
        """The accelerator's name, or `None` on a CPU."""

    @property
    def count(self) -> int:
        """The number of devices that this rank's model is spread over."""

    @property
    def cuda_index(self) -> int | None:
        """The CUDA device's index, or `None` on any other device."""

    def memory(self) -> Mapping[str, float]:
        """Return the allocator's figures by name, such as `allocated_bytes`. Empty on a CPU.

        Of several devices, each figure is the highest. This does not wait for the device.
        """

    def free_bytes(self) -> float | None:
        """Return how many more bytes could be allocated, or `None` if that is unknown."""


class Flops(Protocol):
    """Counts the model's floating-point operations on this rank. This is `run.host.flops`."""

    def record(self) -> None:
        """Start recording the calls of the model. Call it before a step's first forward pass."""

    def count(self) -> float:
        """Stop recording, and return the forward and backward FLOPs of the recorded calls.

        Raises:
            `UnsupportedError` if the model is sharded, or if no call was recorded.
        """


class OwnTime(Protocol):
    """Times this rank's computation, without its waits for other ranks.

    This is `run.host.own_time`. The run has a single timer, so only one callback can use it.
    """

    def start(self) -> None:
        """Install the timing hooks on the model. Call it once, in `on_start`."""

    def enter(self, phase: Phase) -> None:
        """Tell the timer that a phase begins. Call it in `on_phase`.

        Args:
            phase: The phase that `on_phase` received.
        """

    def lap(self) -> float:
        """Return the seconds of computation since the last call. On CUDA, it waits for the GPU."""
