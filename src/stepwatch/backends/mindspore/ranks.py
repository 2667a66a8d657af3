"""The ranks of MindSpore's world group."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication, ops

from stepwatch.backends.mindspore.arrays import MindSporeArrays
from stepwatch.engine.collectives import Collectives

# MindSpore's collectives have no float64, so a number is sent as a sum of this many float32s.
_PARTS = 3


class MindSporeRanks(Collectives):
    """Sums have float32's precision, but a number from only one rank arrives exactly."""

    def __init__(self) -> None:
        is_distributed = communication.GlobalComm.INITED
        self.rank = communication.get_rank() if is_distributed else 0
        self.local_rank = communication.get_local_rank() if is_distributed else 0
        self.world_size = communication.get_group_size() if is_distributed else 1
        self.data_parallel_size = self.world_size
        self._begun = 0

    @property
    def is_connected(self) -> bool:
        return self.world_size == 1 or bool(communication.GlobalComm.INITED)

    def sum(
        self, numbers: Sequence[float], held: Sequence[Any] = (), own: Sequence[Any] = ()
    ) -> list[float]:
        arrays = MindSporeArrays()
        on_device = [*held, *(arrays.hold(each) for each in own if arrays.is_array(each))]
        read = iter(arrays.fetch(on_device)() if on_device else ())
        shared = [*numbers, *(next(read) for each in held for _ in range(len(each)))]
        places = np.zeros((self.world_size, len(own)))
        places[self.rank] = [next(read) if arrays.is_array(each) else each for each in own]
        packet = np.concatenate([shared, places.ravel()])
        return list((packet if self.world_size == 1 else self._all_reduce(packet)).tolist())

    def collectives_begun(self) -> int:
        """Count only stepwatch's collectives. MindSpore does not count its own."""
        return self._begun

    def _all_reduce(self, packet: np.ndarray) -> np.ndarray:
        # Round the size up to a power of two, since each size gets its own kernel.
        parts = np.zeros((_PARTS, 1 << len(packet).bit_length()), np.float32)
        rest = packet
        with np.errstate(all="ignore"):
            for part in parts[:, : len(packet)]:
                part[:] = rest
                rest = np.nan_to_num(rest - part, nan=0.0, posinf=0.0, neginf=0.0)
        self._begun += 1
        sums: np.ndarray = ops.AllReduce()(ms.Tensor(parts)).asnumpy().sum(0, dtype=np.float64)
        return sums[: len(packet)]
