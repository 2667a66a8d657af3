"""Puts the torch parts together into a host."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stepwatch.api.host import Capability, Checkpoints, Host
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.arrays import TorchArrays
from stepwatch.backends.torch.device import TorchDevice
from stepwatch.backends.torch.flops import TorchFlops
from stepwatch.backends.torch.gradients import TorchStatistics
from stepwatch.backends.torch.inspection.activations import TorchActivationProbe
from stepwatch.backends.torch.inspection.inspector import TorchInspector
from stepwatch.backends.torch.layers import TorchLayers
from stepwatch.backends.torch.own_time import TorchOwnTime
from stepwatch.backends.torch.parameters import Cover, Parameters
from stepwatch.backends.torch.precision import TorchPrecision
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.snapshots import TorchSnapshots
from stepwatch.backends.torch.update import TorchLearningRates
from stepwatch.engine.collectives import gather_now
from stepwatch.utils.errors import UnsupportedError


class TorchParts:
    """The parts under their own types, for an adapter that drives them."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        scaler: Any,
        autocast: torch.dtype | None = None,
        cover: Cover,
        device: torch.device | None = None,
        data_parallel_size: int | None = None,
        local_rank: int | None = None,
        accumulates: bool,
        wrapped: nn.Module | None = None,
    ) -> None:
        """`wrapped` is what the trainer calls, if that is not `model`."""
        self.optimizers = optimizers
        self.parameters = Parameters(model, optimizers, cover)
        devices = [tensor.device for tensor in self.parameters.tensors] or [torch.device("cpu")]
        self.device = device or next((each for each in devices if each.type != "cpu"), devices[0])
        self.ranks = TorchRanks(
            model, self.device, data_parallel_size=data_parallel_size, local_rank=local_rank
        )
        self.statistics = TorchStatistics(self.parameters, self.ranks.world_size)
        self.learning_rates = TorchLearningRates(optimizers)
        self.precision = TorchPrecision(
            model, optimizers, self.device, scaler=scaler, autocast=autocast
        )
        self.flops = TorchFlops(model)
        self.layers = TorchLayers(model, self.ranks.world_size)
        wrapped = model if wrapped is None else wrapped
        self._own_time = TorchOwnTime(wrapped, self.device)
        self._activations = TorchActivationProbe(wrapped)
        self._inspector = TorchInspector(
            wrapped, optimizers, self.ranks, self.precision, accumulates=accumulates
        )

    def host(
        self,
        name: str,
        *,
        lacks: Mapping[Capability, str],
        trainer: Any = None,
        checkpoints: Checkpoints | None = None,
        packages: Sequence[str] = (),
        draws_progress: bool = False,
        extras: Mapping[str, Any] | None = None,
    ) -> Host:
        """`extras` are further objects with a `state_dict`, which snapshots cover."""
        if "statistics" not in lacks:
            self._check_same_model()
        snapshots = TorchSnapshots(self.parameters, self.optimizers, extras or {})
        return Host(
            name=name,
            trainer=trainer,
            model=wrappers.unwrap(self.parameters.model),
            optimizers=self.optimizers,
            arrays=TorchArrays(),
            ranks=self.ranks,
            device=TorchDevice(self.device),
            own_time=self._own_time,
            statistics=None if "statistics" in lacks else self.statistics,
            inspector=None if "statistics" in lacks else self._inspector,
            activations=None if "activations" in lacks else self._activations,
            learning_rates=None if "learning_rates" in lacks else self.learning_rates,
            checkpoints=checkpoints,
            snapshots=None if "snapshots" in lacks else snapshots,
            precision=None if "precision" in lacks else self.precision,
            flops=None if "flops" in lacks else self.flops,
            layers=None if "layers" in lacks else self.layers,
            lacks=lacks,
            packages=("torch", *packages),
            draws_progress=draws_progress,
            release=self._release,
        )

    def _release(self) -> None:
        self.learning_rates.remove_factor()
        self.precision.release()
        self.flops.release()
        self._own_time.release()
        self._inspector.release()
        self._activations.release()

    def _check_same_model(self) -> None:
        digest = zlib.crc32("\n".join(self.parameters.names).encode())
        if len(set(gather_now(self.ranks, digest).values())) > 1:
            raise UnsupportedError(
                "the ranks hold different parameters, as in pipeline parallelism, "
                "so stepwatch cannot give global gradient norms"
            )
