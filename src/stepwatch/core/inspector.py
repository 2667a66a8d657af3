"""What a host can measure inside a model, beyond the step's one norm pass."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

from stepwatch.core.host import Array, Statistic
from stepwatch.core.metrics.buffer import Reduce


class Norms(NamedTuple):
    """Of the parts that this rank holds, with the reduction that makes them whole."""

    statistic: Statistic
    reduce: Reduce


class Activations(NamedTuple):
    """Of one step's forward passes on this rank."""

    rms: Statistic
    largest: Statistic
    calls: Sequence[str]
    """The modules, in the order in which they returned."""
    largest_by_call: Array


class Inspector(Protocol):
    """Names are free of wrappers. No method reads the device, unless it says so."""

    def parameter_names(self, *, trainable: bool) -> list[str]: ...

    def weight_norms(self, names: Collection[str]) -> Norms | None:
        """Of those that are trainable."""

    def moment_norms(self, names: Collection[str], moment: Literal["m", "v"]) -> Norms | None:
        """Of Adam's first or second moment."""

    def watch_local_gradients(self) -> None:
        """Before a step's first forward pass."""

    def local_gradient_norms(self) -> Statistic | None:
        """After its last backward pass: this rank's own, unscaled, before any reduction."""

    def keep_weights(self, owner: object, names: Collection[str]) -> None:
        """Before an update."""

    def update_ratios(self, owner: object) -> Statistic | None:
        """After it: the change's norm over the weight's. With shards, by a collective."""

    def stable_ranks(
        self, names: Collection[str], iterations: int | None
    ) -> tuple[Statistic, Statistic] | None:
        """The top eigenvalue of each WᵀW, and the stable rank. With shards, by collectives."""


class ActivationProbe(Protocol):
    def module_names(self) -> list[str]: ...

    def watch(self, owner: object, names: Collection[str]) -> None:
        """Before a step's first forward pass."""

    def pause(self, is_paused: bool) -> None:
        """Around an evaluation."""

    def take(self, owner: object) -> Activations | None:
        """After its last. Removes the hooks."""
