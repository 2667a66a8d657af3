"""The `Probe` of a MindSpore network."""

from collections.abc import Callable, Collection
from typing import Any

import mindspore as ms
import numpy as np
import xxhash
from mindspore import nn, ops

from stepwatch.api.probe import Module, Weight, WeightSample
from stepwatch.engine.counting import arrays_in, has_enough_values

_SAMPLED_VALUES = 256
_MODE_DEPENDENT = ("Dropout", "BatchNorm")


class MindSporeProbe:
    """MindSpore shows neither a gradient's elements nor the calls inside a graph."""

    def __init__(self, network: Any, optimizer: Any, *, is_replicated: bool) -> None:
        self._network = network
        self._optimizer = optimizer
        self.reduces_gradients = is_replicated

    def weights(self) -> dict[str, Weight]:
        groups = self._groups()
        return {
            # A step differentiates only the optimizer's parameters, but the others take part too.
            each.name: Weight(
                each.size, str(each.dtype).lower(), each.ndim > 1, groups.get(each.name), True
            )
            for each in self._network.trainable_params()
        }

    def count_foreign_parameters(self) -> int:
        own = set(map(id, self._network.get_parameters()))
        return sum(id(each) not in own for each in getattr(self._optimizer, "parameters", ()))

    def sample_weights(self, names: Collection[str]) -> dict[str, WeightSample]:
        return {
            each.name: WeightSample(_sampled(each), None)
            for each in self._network.trainable_params()
            if each.name in names
        }

    def nonfinite_weights(self) -> list[str]:
        trainable = self._network.trainable_params()
        return [each.name for each in trainable if not ops.isfinite(each).all()]

    def replica_checksums(self) -> dict[str, tuple[str, str]]:
        trainable = self._network.trainable_params() if self.reduces_gradients else ()
        return {
            each.name: ("", xxhash.xxh3_64_hexdigest(each.asnumpy().tobytes()))
            for each in trainable
        }

    def batch_checksum(self, batch: Any) -> float | None:
        if not has_enough_values(batch):
            return None
        tensors = [e for _, e in arrays_in(batch) if e.dtype != ms.string and e.size]
        return float(xxhash.xxh32_intdigest(b"".join(_sampled(e).tobytes() for e in tensors)))

    def modules(self) -> dict[str, Module]:
        return {
            name: Module(
                cell.training,
                any(kind in type(cell).__name__ for kind in _MODE_DEPENDENT),
                isinstance(cell, nn.CellList | nn.CellDict),
            )
            for name, cell in self._network.cells_and_names()
        }

    def watch_calls(
        self, listener: Callable[[str, bool], None], names: Collection[str] | None = None
    ) -> Callable[[], None]:
        return lambda: None

    def watch_clearing(self) -> Callable[[], bool | None]:
        return lambda: True  # Each step returns new gradients.

    def _groups(self) -> dict[str, int]:
        """Number the groups as `MindSporeLearningRates` does."""
        optimizer = self._optimizer
        if hasattr(optimizer, "param_groups"):
            groups = enumerate(optimizer.param_groups)
            return {each.name: index for index, group in groups for each in group["params"]}
        names = [each.name for each in getattr(optimizer, "parameters", ())]
        if not getattr(optimizer, "is_group_lr", False):
            return dict.fromkeys(names, 0)
        rates = list(map(id, optimizer.group_lr))
        return dict(zip(names, map(list(dict.fromkeys(rates)).index, rates), strict=True))


def _sampled(tensor: Any) -> Any:
    """Only the sample leaves the device."""
    sample = tensor.reshape(-1)[:: (tensor.size // _SAMPLED_VALUES + 1) | 1]
    return sample.astype(ms.float32).asnumpy().astype(np.float64)
