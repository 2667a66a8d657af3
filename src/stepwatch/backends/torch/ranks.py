"""The ranks of `torch.distributed`'s default process group."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepwatch.backends.torch import wrappers
from stepwatch.engine.collectives import Collectives
from stepwatch.utils.errors import ConfigError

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

    @property
    def is_connected(self) -> bool:
        return self.world_size == 1 or dist.is_initialized()

    def sum(
        self, numbers: Sequence[float], held: Sequence[Tensor] = (), own: Sequence[Any] = ()
    ) -> list[float]:
        packet = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        packet = packet.to(self._device, non_blocking=True)
        if held:
            packet = torch.cat([packet, *(tensor.to(self._device) for tensor in held)])
        size = len(packet) + len(own) * self.world_size
        buffer, _ = _cached_buffer(1 << (size - 1).bit_length(), self._device)
        buffer.zero_()[: len(packet)] = packet
        for place, value in enumerate(own, start=len(packet) + len(own) * self.rank):
            buffer[place : place + 1] = value
        if self.world_size > 1:
            dist.all_reduce(buffer)
        return buffer[:size].tolist()

    def collectives_begun(self) -> int:
        if self.world_size == 1:
            return 0
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]


@functools.cache
def _cached_buffer(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a cached buffer, and a view of it that keeps gloo from holding the last reference.

    Otherwise gloo's thread would enter Python to release the buffer just after the collective. On
    Python 3.11, a loader worker that is forked at that moment hangs forever.
    """
    with torch.inference_mode(False):
        buffer = torch.zeros(size, dtype=torch.float64, device=device)
        return buffer, buffer[:0]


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
