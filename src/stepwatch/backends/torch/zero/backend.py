"""The torch capabilities for a DeepSpeed engine."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwatch.api.host import Capability
from stepwatch.api.probe import Weight, WeightSample
from stepwatch.api.update import is_nonfinite
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.inspection.probe import TorchProbe
from stepwatch.backends.torch.learning_rates import TorchLearningRates
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.precision import TorchPrecision
from stepwatch.backends.torch.sharded_norms import Layout
from stepwatch.backends.torch.snapshots import Snapshot, TorchSnapshots
from stepwatch.backends.torch.state import digests
from stepwatch.backends.torch.update import TorchUpdate
from stepwatch.backends.torch.zero.internals import Zero
from stepwatch.engine.engine import Engine

LACKS: dict[Capability, str] = {
    "inspector": "DeepSpeed keeps the optimizer's state in flat partitions",
    "layers": "DeepSpeed overwrites the layers' weights from its own copies",
    "reruns": "DeepSpeed reduces each micro-batch into buffers of its own",
    "flops": "stepwatch cannot copy a model that DeepSpeed holds",
    "own_time": "DeepSpeed waits for other ranks within the forward and backward passes",
}


class _View:
    """The inner optimizer, as if it had other parameters."""

    def __init__(self, zero: Zero, groups: Sequence[Sequence[Tensor]]) -> None:
        self._zero = zero
        self.param_groups = [{"params": each} for each in groups]

    @property
    def state(self) -> Any:
        return self._zero.inner.state


class _Layout(Layout):
    def __init__(self, zero: Zero) -> None:
        super().__init__(zero.engine, 1)
        self._zero = zero

    @property
    def is_torchs(self) -> bool:
        return False

    def piece(self, parameter: Tensor) -> tuple[Tensor, float, bool] | None:
        grad = self._zero.gradient(parameter)
        return None if grad is None else (grad, self._zero.loss_scale**-2, False)


class _Precision(TorchPrecision):
    def __init__(self, zero: Zero, device: torch.device) -> None:
        super().__init__(zero.engine, [], device, scaler=None)
        self._zero = zero
        self.scales_loss = bool(zero.engine.fp16_enabled())

    def loss_scale(self) -> float:
        return self._zero.loss_scale

    def unscaled(self, values: Tensor) -> Tensor:
        return values / self.loss_scale()

    def held_back(self) -> float:
        return float(self.scales_loss)

    def switch_off(self) -> bool:
        return not (self.scales_loss or self._zero.engine.bfloat16_enabled())


class _Probe(TorchProbe):
    def __init__(self, zero: Zero, optimizers: Sequence[Any]) -> None:
        super().__init__(zero.engine, optimizers, is_known=not zero.shards_weights)
        self._zero = zero

    @property
    def reduces_gradients(self) -> bool:
        return True

    def weights(self) -> dict[str, Weight]:
        """The optimized parameters have no `.grad`, and their updates are made in float32."""
        return {
            name: each if each.group is None else each._replace(dtype="float32", has_gradient=True)
            for name, each in super().weights().items()
        }

    @torch.no_grad()
    def sample_weights(self, names: Collection[str]) -> dict[str, WeightSample]:
        trained = {each for group in self._zero.trained for each in group}
        chosen = {name: each for name, each in self.trainable().items() if name in names}
        samples = super().sample_weights([k for k, each in chosen.items() if each not in trained])
        for name, each in chosen.items():
            pair = (self._zero.master(each), self._zero.gradient(each)) if each in trained else ()
            found = [
                digests.sampled(part).double().cpu().numpy() for part in pair if part is not None
            ]
            if len(found) == 2:
                samples[name] = WeightSample(*found)
        return samples


class _Snapshots(TorchSnapshots):
    def __init__(self, zero: Zero, masters: Sequence[Any], extras: Mapping[str, Any]) -> None:
        super().__init__(Parameters(zero.engine, masters, "model"), masters, extras)
        self._zero = zero

    def restore(self, snapshot: Snapshot) -> None:
        with self._zero.partitioned():
            super().restore(snapshot)


class ZeroBackend(TorchBackend):
    def __init__(self, engine: Any) -> None:
        self.zero = zero = Zero(engine)
        masters: list[Any] = [_View(zero, zero.masters)]
        trained: list[Any] = [_View(zero, zero.trained)]
        super().__init__(
            engine,
            trained,
            scaler=None,
            cover="optimized",
            device=torch.device(engine.device),
            data_parallel_size=engine.dp_world_size,
            accumulates=True,
            layout=_Layout(zero),
        )
        self._trained, self.optimizers, self.stateful_optimizers = trained, [zero.inner], masters
        self._rates = TorchLearningRates(self.optimizers)
        self.precision = _Precision(zero, self.device)

    def step(
        self, engine: Engine, update: TorchUpdate, step: Callable[[], Any], **options: Any
    ) -> None:
        """Call in place of the ZeRO optimizer's `step`. `options` are for `TorchUpdate.prepare`."""
        if engine.hooks.listens("on_gradients"):
            engine.run.warn("in on_gradients, `.grad` is None: DeepSpeed has taken the gradients")
        limit = self.zero.engine.gradient_clipping() or math.inf
        update.prepare(clip_norm=limit, shares_norm=False, may_be_late=False, **options)
        if engine.applies:
            with update.scaled_rates():
                step()
            engine.has_changed_weights &= not self.zero.optimizer.overflow
            engine.updated()
        else:
            vitals = engine.run.update.vitals
            overflows = bool(
                vitals and is_nonfinite(vitals.grad_norm) and self.precision.scales_loss
            )
            self.zero.skip(step, lowers_scale=overflows and not engine.run.update.spares_loss_scale)

    def _build_snapshots(self, extras: Mapping[str, Any]) -> TorchSnapshots:
        return _Snapshots(self.zero, self.stateful_optimizers, extras)

    def _build_probe(self, *, is_known: bool) -> TorchProbe:
        return _Probe(self.zero, self._trained)
