"""The `Inspector` of a MindSpore network."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from stepwatch.api.inspection import Norms
from stepwatch.api.optimization import Statistic
from stepwatch.backends.mindspore.arrays import norms, small_norms, statistic
from stepwatch.backends.mindspore.gradients import MindSporeStatistics

# What Adam, AdamWeightDecay and the AdamW of mint and of MindFormers call their moments.
_MOMENTS = (("moment1", "moment2"), ("moments1", "moments2"), ("exp_avg", "exp_avg_sq"))
# Equivalent to 2 ** 18 power iterations, whose error is below float32's rounding.
_SQUARINGS = 18


class MindSporeInspector:
    def __init__(self, network: Any, optimizer: Any, statistics: MindSporeStatistics) -> None:
        self._network = network
        self._optimizer = optimizer
        self._statistics = statistics
        self._before: dict[int, dict[str, Any]] = {}

    def parameter_names(self, *, trainable: bool) -> list[str]:
        parameters = self._network.get_parameters()
        return [each.name for each in parameters if each.requires_grad or not trainable]

    def weight_norms(self, names: Collection[str]) -> Norms | None:
        return _norms(self._chosen(names), norms)

    def moment_norms(self, names: Collection[str], moment: Literal["m", "v"]) -> Norms | None:
        optimizer = self._optimizer
        for first, second in _MOMENTS:
            if hasattr(optimizer, first) and hasattr(optimizer, second):
                moments = getattr(optimizer, first if moment == "m" else second)
                pairs = zip(optimizer.parameters, moments, strict=True)
                return _norms({p.name: each for p, each in pairs if p.name in names}, small_norms)
        return None

    def watch_local_gradients(self) -> None:
        """The probe is part of the graph, so it measures on every step."""

    def local_gradient_norms(self) -> Statistic | None:
        return self._statistics.local()

    def keep_weights(self, owner: object, names: Collection[str]) -> None:
        self._before[id(owner)] = {name: each + 0 for name, each in self._chosen(names).items()}

    def update_ratios(self, owner: object) -> Statistic | None:
        before = self._before.pop(id(owner), None)
        if not before:
            return None
        now = self._chosen(before)
        changes = ops.cat([norms([now[name] - each]) for name, each in before.items()])
        ratios = changes / norms(list(before.values()))
        return Statistic(tuple(before), ops.where(changes == 0, changes, ratios), None)

    def stable_ranks(
        self, names: Collection[str], iterations: int | None
    ) -> tuple[Statistic, Statistic] | None:
        cells = (cell for _, cell in self._network.cells_and_names())
        kernels = {cell.weight.name for cell in cells if isinstance(cell, nn.layer.conv._Conv)}
        labels, pairs = [], []
        for name, parameter in self._chosen(names).items():
            if parameter.ndim < 2 or not parameter.size:
                continue
            whole = parameter.astype(ms.float32)
            if whole.ndim == 3 and name not in kernels:
                labels += [f"{name}/expert_{index}" for index in range(len(whole))]
                labels += [f"{name}/expert_{summary}" for summary in ("max", "min", "mean")]
                each = [top_eigenvalue_and_stable_rank(expert, iterations) for expert in whole]
                experts = ops.stack(each)
                pairs += [*each, experts.amax(0), experts.amin(0), experts.mean(0)]
            else:
                labels.append(name)
                pairs.append(
                    top_eigenvalue_and_stable_rank(whole.reshape(len(whole), -1), iterations)
                )
        if not labels:
            return None
        tops, ranks = ops.stack(pairs).unbind(1)
        return Statistic(tuple(labels), tops, None), Statistic(tuple(labels), ranks, None)

    def _chosen(self, names: Collection[str]) -> dict[str, Any]:
        return {each.name: each for each in self._network.trainable_params() if each.name in names}


def _norms(tensors: Mapping[str, Any], measure: Any) -> Norms | None:
    if not tensors:
        return None
    return Norms(statistic(list(tensors), measure(list(tensors.values()))), "none")


def top_eigenvalue_and_stable_rank(matrix: Any, iterations: int | None) -> Any:
    """Use only matrix products, since Ascend has no eigensolver. `iterations=None` is exact."""
    if matrix.shape[0] > matrix.shape[1]:
        matrix = matrix.T
    squared_size = ops.square(matrix).sum(1).sum()
    # Normalize, so that nothing overflows. A NaN reaches the result through `squared_size`.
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
