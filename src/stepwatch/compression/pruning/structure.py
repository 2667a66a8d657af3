"""The patterns in which weights are pruned."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stepwatch.utils.errors import ConfigError

_NAMED = ("unstructured", "channel", "filter")


class Structure(NamedTuple):
    kind: str
    """`unstructured`, `channel`, `filter`, `block` or `n:m`."""
    sizes: tuple[int, int] = (1, 1)
    """A block's rows and columns, or N and M."""

    @property
    def max_sparsity(self) -> float:
        return 1 - self.sizes[0] / self.sizes[1] if self.kind == "n:m" else 1.0

    def check_fits(self, name: str, shape: Sequence[int]) -> None:
        """Raise if a weight does not divide into this structure. `shape` has the outputs first."""
        if self.kind == "unstructured":
            return
        rows = self.sizes[0] if self.kind == "block" else 1
        if len(shape) < 2 or shape[0] % rows or shape[1] % self.sizes[1]:
            raise ConfigError(
                f"{name}, of shape {tuple(shape)}, does not divide into this mask_structure. "
                "Choose another structure, or add the weight to ignore."
            )


def parse_structure(text: str) -> Structure:
    if text in _NAMED or text == "0:0":
        return Structure("unstructured" if text == "0:0" else text)
    if (found := re.fullmatch(r"(\d+):(\d+)", text)) and 0 < int(found[1]) < int(found[2]):
        return Structure("n:m", (int(found[1]), int(found[2])))
    if found := re.fullmatch(r"block_([1-9]\d*) ?[,x] ?([1-9]\d*)", text):
        return Structure("block", (int(found[1]), int(found[2])))
    raise ConfigError(
        f"expected {', '.join(_NAMED)}, N of M kept as in '2:4', or rows and columns as in "
        f"'block_1,4'; got {text!r}"
    )
