"""The model's own modules and tensors, for callbacks that change or count them."""

from collections.abc import Mapping
from typing import Any, Protocol

from stepwatch.core.host import Array


class Layers(Protocol):
    """Names are free of wrappers."""

    why_not_replaceable: str | None
    """Why a weight cannot be swapped for a tensor of another kind, if it cannot."""

    def modules(self, model: Any = None) -> dict[str, Any]:
        """Those of the run's model or of another, by each of their names. The root's is empty."""

    def settle(self) -> None:
        """Drop the gathered copies of sharded weights, which a change would leave stale."""

    def state(self) -> dict[str, Any]:
        """The model's `state_dict`."""

    def is_sharded(self, tensor: Array) -> bool: ...

    def local(self, tensor: Array) -> Array:
        """This rank's part, sharing its memory."""

    def copies(self, tensor: Array) -> int:
        """How many ranks hold the same part."""

    def whole(self, tensor: Array) -> Array:
        """If it is sharded, by a collective."""

    def part_of(self, whole: Array, like: Array) -> Array:
        """What this rank would hold of `whole`, were it sharded as `like` is."""

    def note_quantization(self, configs: Mapping[str, Any]) -> None:
        """These layers now have quantized weights, which the model's own saving must know."""
