"""Assembles the torch capabilities into a `Host`."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stepwatch.api.host import Capability, Host
from stepwatch.backends.torch import device_skip, wrappers
from stepwatch.backends.torch.arrays import TorchArrays
from stepwatch.backends.torch.device import TorchDevice, devices_of
from stepwatch.backends.torch.flops import TorchFlops
from stepwatch.backends.torch.gradients import Gradients
from stepwatch.backends.torch.inspection.activations import TorchActivationProbe
from stepwatch.backends.torch.inspection.inspector import TorchInspector
from stepwatch.backends.torch.inspection.probe import TorchProbe
from stepwatch.backends.torch.inspection.samples import TorchSamples
from stepwatch.backends.torch.layers import TorchLayers
from stepwatch.backends.torch.learning_rates import TorchLearningRates
from stepwatch.backends.torch.own_time import TorchOwnTime
from stepwatch.backends.torch.parameters import Cover, Parameters
from stepwatch.backends.torch.precision import TorchPrecision
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.reruns import TorchReruns
from stepwatch.backends.torch.sharded_norms import Layout
from stepwatch.backends.torch.snapshots import TorchSnapshots
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.engine.engine import Engine
from stepwatch.utils.errors import UnsupportedError


class TorchBackend:
    """Builds the `Host` for a torch model, and the object that controls its updates."""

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
        layout: Layout | None = None,
    ) -> None:
        """`wrapped` is the module that the trainer calls, if that is not `model`."""
        self._layout = layout
        self.optimizers = self.stateful_optimizers = optimizers
        """Under DeepSpeed, the second has the parameters that the optimizer's state is about."""
        self.parameters = Parameters(model, optimizers, cover)
        found = devices_of(model if wrapped is None else wrapped, self.parameters.tensors)
        self.device = device or found[0]
        self._devices = found if len(found) > 1 else [self.device]
        self.ranks = TorchRanks(
            model, self.device, data_parallel_size=data_parallel_size, local_rank=local_rank
        )
        self._gradients = Gradients(self.parameters, self.ranks.world_size, layout)
        self._rates = TorchLearningRates(optimizers)
        self.precision = TorchPrecision(
            model, optimizers, self.device, scaler=scaler, autocast=autocast
        )
        self.flops = TorchFlops(model)
        self.layers = TorchLayers(model, self.ranks.world_size)
        self._wrapped = wrapped = model if wrapped is None else wrapped
        self._own_time = TorchOwnTime(wrapped, self.device)
        self._activations = TorchActivationProbe(wrapped)
        self._inspector = TorchInspector(
            wrapped, optimizers, self.ranks, self.precision, accumulates=accumulates
        )
        self.samples = TorchSamples()
        self.reruns = TorchReruns(
            wrapped, self.parameters, optimizers, self.device, self.ranks.world_size
        )

    def host(
        self,
        name: str,
        *,
        lacks: Mapping[Capability, str],
        packages: Sequence[str] = (),
        extras: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Host:
        """Build the `Host`, without the capabilities in `lacks`.

        `extras` are more objects with a `state_dict`, for snapshots to include. `fields` are the
        fields of `Host` that describe the trainer.
        """
        if "statistics" not in lacks and self._layout is None:
            self._check_same_model()
        snapshots = self._build_snapshots(extras or {})
        self._probe = self._build_probe(is_known="layers" not in lacks)
        return Host(
            name=name,
            model=wrappers.unwrap(self.parameters.model),
            optimizers=self.optimizers,
            arrays=TorchArrays(self.device),
            ranks=self.ranks,
            device=TorchDevice(self._devices),
            own_time=None if "own_time" in lacks else self._own_time,
            statistics=None if "statistics" in lacks else self._gradients,
            inspector=None if lacks.keys() & {"statistics", "inspector"} else self._inspector,
            activations=None if "activations" in lacks else self._activations,
            learning_rates=None if "learning_rates" in lacks else self._rates,
            snapshots=None if "snapshots" in lacks else snapshots,
            precision=None if "precision" in lacks else self.precision,
            flops=None if "flops" in lacks else self.flops,
            layers=None if "layers" in lacks else self.layers,
            probe=self._probe,
            samples=self.samples,
            reruns=None if "reruns" in lacks else self.reruns,
            lacks=lacks,
            packages=("torch", *packages),
            release=self._release,
            **fields,
        )

    def control_updates(self, engine: Engine) -> TorchUpdate | None:
        """Return the object that controls updates, or `None` if stepwatch can only observe them."""
        if "updates" in engine.run.host.lacks:
            return None
        # With weights on the CPU or on another GPU, the optimizer would wait for the decision.
        place, *others = {each.device for each in self.parameters.tensors} or {self.device}
        runs_ahead = device_skip.runs_ahead(place) and not others
        parts = self._gradients, self._rates, self.optimizers, self.precision, self.reruns
        return TorchUpdate(engine, *parts, runs_ahead=runs_ahead)

    def control_turn(self, engine: Engine, index: int) -> TorchUpdate:
        """Return the object that controls the updates of one optimizer that steps on its own."""
        own = [self.optimizers[index]]
        parameters = Parameters(self.parameters.model, own, "optimized")
        gradients = Gradients(parameters, self.ranks.world_size, self._layout)
        return TorchUpdate(
            engine, gradients, self._rates, own, self.precision, self.reruns, turn=index
        )

    def before_backward(self, engine: Engine, loss: torch.Tensor) -> None:
        """The trainer's adapter calls this with each loss whose backward pass is about to run."""
        self.reruns.note_loss(loss)
        if engine.is_rerunning:
            self.samples.rerun(self.reruns.current, loss)
        else:
            self.samples.watch_backward(loss)

    def _build_snapshots(self, extras: Mapping[str, Any]) -> TorchSnapshots:
        return TorchSnapshots(self.parameters, self.optimizers, extras)

    def _build_probe(self, *, is_known: bool) -> TorchProbe:
        return TorchProbe(self._wrapped, self.optimizers, is_known=is_known)

    def _release(self) -> None:
        self._rates.remove_factor()
        self.precision.release()
        self.flops.release()
        self._own_time.release()
        self._inspector.release()
        self._activations.release()
        self._probe.release()
        self.reruns.release()
        self.samples.start_step(was_sound=False)

    def _check_same_model(self) -> None:
        digest = zlib.crc32("\n".join(self.parameters.names).encode())
        if len(set(self.ranks.gather(digest).values())) > 1:
            raise UnsupportedError(
                "the ranks hold different parameters, so stepwatch cannot give global gradient "
                "norms. In a pipeline of torch.distributed.pipelining, build the schedule first."
            )
