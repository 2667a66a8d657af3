"""The ranks of `torch.distributed`'s default process group."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.arrays import TorchArrays
from stepwatch.engine.collectives import Collectives
from stepwatch.utils.errors import ConfigError

_BLOCK = 64
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


class TorchRanks(Collectives):
    """Built when a run starts, so the process group can be set up at any time before that."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        *,
        data_parallel_size: int | None = None,
        local_rank: int | None = None,
    ) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.world_size = dist.get_world_size() if is_distributed else 1
        self.local_rank = _local_rank(self.rank) if local_rank is None else local_rank
        if data_parallel_size is None:
            data_parallel_size = wrappers.data_parallel_size(model, self.world_size)
        if self.world_size % data_parallel_size:
            raise ConfigError(
                f"data_parallel_size={data_parallel_size} does not divide "
                f"the world size, {self.world_size}"
            )
        self.data_parallel_size = data_parallel_size
        self._device = _collective_device(device) if is_distributed else device
        self._arrays = TorchArrays(self._device)

    @property
    def is_connected(self) -> bool:
        return self.world_size == 1 or dist.is_initialized()

    def sum(
        self, numbers: Sequence[float], held: Sequence[Any] = (), own: Sequence[Any] = ()
    ) -> list[float]:
        return self._all_reduce(numbers, held, own).tolist()

    def start_sum(
        self, numbers: Sequence[float], held: Sequence[Any] = (), own: Sequence[Any] = ()
    ) -> tuple[Tensor, Callable[[], list[float]]]:
        sums = self._all_reduce(numbers, held, own).clone()
        return sums, self._arrays.fetch([sums])

    def start_max(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        buffer = self._holding("max", np.array(numbers, np.float64), len(numbers))
        maxima = buffer[: len(numbers)]
        if self.world_size == 1:
            return maxima.tolist
        work: Any = dist.all_reduce(buffer, dist.ReduceOp.MAX, async_op=True)
        if not buffer.is_cpu:
            work.wait()  # Only the stream waits.
        read = self._arrays.fetch([maxima])

        def wait() -> list[float]:
            work.wait()
            return read()

        return wait

    def gather_bytes(self, data: bytes) -> dict[int, bytes]:
        """Short messages take one collective, and others two."""
        room = _BLOCK - 8
        heads = self._all_gather(len(data).to_bytes(8, "little") + data[:room], _BLOCK)
        sizes = heads[:, :8].copy().view("<i8").ravel()
        senders, long = np.flatnonzero(sizes).tolist(), np.flatnonzero(sizes > room).tolist()
        rows = heads[:, 8:] if len(long) < 2 else self._all_gather(data, int(sizes.max()))
        whole, width, lengths = rows.tobytes(), rows.shape[1], sizes.tolist()
        by_rank = {rank: whole[rank * width : rank * width + lengths[rank]] for rank in senders}
        if len(long) == 1:
            by_rank[long[0]] = self._broadcast(data, long[0], lengths[long[0]])
        return by_rank

    def collectives_begun(self) -> int:
        if self.world_size == 1:
            return 0
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]

    def _all_reduce(
        self, numbers: Sequence[float], held: Sequence[Any], own: Sequence[Any]
    ) -> Tensor:
        """The ranks' `own` values ride along in slots, since a gather would be a second call."""
        shared, tensors = list(numbers), []
        for each in held:
            if isinstance(each, Tensor):
                tensors.append((len(shared), each))
                shared += [0.0] * len(each)
            else:
                shared.append(each)
        size = len(shared) + len(own) * self.world_size
        values = np.zeros(size)
        values[: len(shared)] = shared
        for place, value in enumerate(own, start=len(shared) + len(own) * self.rank):
            if isinstance(value, Tensor):
                tensors.append((place, value.reshape(1)))
            else:
                values[place] = value
        buffer = self._holding("sum", values, size)
        for place, tensor in tensors:
            _fill(buffer[place:], tensor)
        if self.world_size > 1:
            dist.all_reduce(buffer)
        return buffer[:size]

    def _all_gather(self, data: bytes, longest: int) -> np.ndarray:
        own = self._holding("bytes", _as_array(data), longest)
        everyones = self._holding("gathered", _as_array(b""), len(own) * self.world_size)
        # torch 2.13 has renamed it.
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(everyones, own)
        return everyones.cpu().numpy().reshape(self.world_size, -1).copy()

    def _broadcast(self, data: bytes, sender: int, size: int) -> bytes:
        buffer = self._holding("bytes", _as_array(data if self.rank == sender else b""), size)
        dist.broadcast(buffer, sender)
        return buffer[:size].cpu().numpy().tobytes()

    def _holding(self, purpose: str, values: np.ndarray, size: int) -> Tensor:
        """Return the values and then zeros. Sizes are rounded up, so that few are cached."""
        size = -(-max(size, 1) // _BLOCK) * _BLOCK
        if self._device.type == "cpu":
            buffer, view = _cached_buffer(purpose, size, values.dtype)[:2]
            view[: len(values)], view[len(values) :] = values, 0
            return buffer
        given = torch.from_numpy(values)
        buffer = torch.zeros(size, dtype=given.dtype, device=self._device)
        if len(values):
            _fill(buffer, given)
        return buffer


def _as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8).copy()


def _fill(buffer: Tensor, values: Tensor) -> None:
    """Copy to the buffer's start. From memory that is not pinned, that would wait for a GPU."""
    if buffer.is_cuda and values.is_cpu:
        values = values.pin_memory()
    buffer[: len(values)].copy_(values, non_blocking=buffer.is_cuda)


@functools.lru_cache(32)
def _cached_buffer(purpose: str, size: int, dtype: np.dtype) -> tuple[Tensor, np.ndarray, Tensor]:
    """Return a buffer, its array, and a view that keeps gloo from holding the last reference.

    Otherwise gloo's thread would enter Python to release the buffer just after the collective. On
    Python 3.11, a loader worker that is forked at that moment hangs forever.
    """
    with torch.inference_mode(False):
        buffer = torch.from_numpy(array := np.zeros(size, dtype))
        return buffer, array, buffer[:0]


def _local_rank(rank: int) -> int:
    """Without a launcher's variable, assume that all ranks were spawned on one node."""
    return next(
        (int(os.environ[name]) for name in _LOCAL_RANK_VARIABLES if name in os.environ), rank
    )


def _collective_device(model_device: torch.device) -> torch.device:
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if model_device.type in served:
        return model_device
    if "cpu" in served:
        return torch.device("cpu")
    return torch.device(served[0], torch.accelerator.current_device_index())
