"""The largest singular value of a weight, squared, and its stable rank."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

# As good as 2 ** 18 power iterations, which leave less than float32's rounding.
_SQUARINGS = 18


def top_eigenvalue_and_stable_rank(matrix: Any, iterations: int | None) -> Any:
    """By products alone, since Ascend has no eigensolver. `iterations=None` is exact."""
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    squared_size = ops.square(matrix).sum(1).sum()
    # Of unit size, nothing overflows. A NaN comes back through the size.
    unit = ops.nan_to_num(matrix / squared_size.sqrt(), 0.0, 0.0, 0.0)
    if iterations is None:
        directions = unit @ unit.T
        for _ in range(_SQUARINGS):
            directions = _unit(directions @ directions)
    else:
        start = np.random.default_rng(0).standard_normal((len(unit), 1))
        directions = ms.Tensor(start, ms.float32)
        for _ in range(iterations):
            directions = _unit(unit @ (unit.T @ directions))
    top = ops.square(unit.T @ directions).sum()
    rank = ops.where(squared_size == 0, squared_size, 1 / top + 0 * squared_size)
    return ops.stack([top * squared_size, rank])


def _unit(matrix: Any) -> Any:
    return matrix / ops.square(matrix).sum().sqrt().clamp(min=1e-30)
