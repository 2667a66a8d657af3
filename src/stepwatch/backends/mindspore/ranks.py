"""The ranks of MindSpore's world group."""

from collections.abc import Callable, Sequence
from itertools import islice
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
        on_device = [arrays.hold(each) for each in (*held, *own) if arrays.is_array(each)]
        read = iter(arrays.fetch(on_device)() if on_device else ())
        shared = list(numbers)
        for each in held:
            shared += islice(read, len(each)) if arrays.is_array(each) else [each]
        places = np.zeros((self.world_size, len(own)))
        places[self.rank] = [next(read) if arrays.is_array(each) else each for each in own]
        packet = np.concatenate([shared, places.ravel()])
        return list((packet if self.world_size == 1 else self._all_reduce(packet)).tolist())

    def start_sum(
        self, numbers: Sequence[float], held: Sequence[Any] = (), own: Sequence[Any] = ()
    ) -> tuple[Any, Callable[[], list[float]]]:
        sums = self.sum(numbers, held, own)
        return ms.Tensor(sums), sums.copy

    def start_max(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        """A maximum of float32s would not be exact, so every rank gets all values."""
        maxima: list[float] = self._from_each(numbers).max(0).tolist()
        return maxima.copy

    def gather_bytes(self, data: bytes) -> dict[int, bytes]:
        sizes = self._from_each([len(data)]).ravel().astype(int)
        if not sizes.any():
            return {}
        starts = np.cumsum([0, *sizes]).tolist()
        packet = np.zeros(starts[-1])
        packet[starts[self.rank] : starts[self.rank + 1]] = list(data)
        whole = self._all_reduce(packet).astype(np.uint8).tobytes()
        return {r: whole[starts[r] : starts[r + 1]] for r in np.flatnonzero(sizes).tolist()}

    def collectives_begun(self) -> int:
        """Count only stepwatch's collectives. MindSpore does not count its own."""
        return self._begun

    def _from_each(self, numbers: Sequence[float]) -> np.ndarray:
        return np.reshape(self.sum([], own=numbers), (self.world_size, -1))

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
