"""Copies MindSpore tensors to the CPU, and computes their norms on the device."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from stepwatch.api.optimization import Statistic


class MindSporeArrays:
    def __init__(self) -> None:
        # Ascend has no float64.
        self._wide = ms.float64 if ms.get_context("device_target") == "CPU" else ms.float32

    def is_array(self, value: object) -> bool:
        return isinstance(value, ms.Tensor)

    def hold(self, value: Any) -> Any:
        # Adding 0 makes a copy, even when the cast returns its input.
        return (value.astype(self._wide) + 0).reshape(-1)

    def hold_scalar(self, value: Any) -> Any:
        return self.hold(value)  # Even on a CPU, MindSpore's operations run behind.

    def fetch(self, held: Sequence[Any]) -> Callable[[], list[float]]:
        joined = held[0] if len(held) == 1 else ops.cat(list(held))
        return lambda: list(joined.asnumpy().tolist())

    def copy(self, batch: Any) -> Any:
        return copy.deepcopy(batch)

    def save(self, value: Any, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **{k: v.asnumpy() for batch in value for k, v in batch.items()})


def norms(tensors: Sequence[Any]) -> Any:
    """Return each tensor's norm in float32, as fp16 would overflow. This also runs in a graph."""
    return ops.stack([_sum_of_squares(each) for each in tensors]).sqrt()


def _sum_of_squares(tensor: Any) -> Any:
    squares = ops.square(tensor.astype(ms.float32))
    # Row by row takes half the time on a CPU. The fused `L2Loss` is 4% off at 20 million elements.
    return squares.sum(-1).sum() if squares.ndim > 1 else squares.sum()


def small_norms(tensors: Sequence[Any]) -> Any:
    """Like `norms`, for values whose squares may underflow in float32."""
    tops = [each.astype(ms.float32).abs().max().clamp(min=1e-30) for each in tensors]
    return norms([each / top for each, top in zip(tensors, tops, strict=True)]) * ops.stack(tops)


def statistic(names: Sequence[str], values: Any) -> Statistic:
    return Statistic(tuple(names), values, ops.square(values).sum().sqrt())
