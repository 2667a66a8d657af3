"""The dtype that a model computes in, and its loss scale."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stepwatch.hosts.pytorch import half_precision
from stepwatch.hosts.pytorch.scaler import is_active, will_hold_back


class TorchPrecision:
    """A host that sets up autocast says so. In a user's own loop, one forward pass is watched."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device,
        *,
        scaler: Any,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.scales_loss = is_active(scaler)
        self._scaler = scaler
        self._optimizers = optimizers
        self._model = model
        self._device_type = device.type
        self._dtype = autocast
        self._probe: RemovableHandle | None = None
        self._tell_trainer: Callable[[], None] = lambda: None
        self._is_off = False
        self._watching, self._switched = ExitStack(), ExitStack()

    def loss_scale(self) -> float:
        return float(self._scaler.get_scale()) if self.scales_loss else 1.0

    def unscaled(self, values: torch.Tensor) -> torch.Tensor:
        """Of what was measured during this step's backward passes. No host read."""
        scale: torch.Tensor | None = self._scaler._scale if self.scales_loss else None
        return values if scale is None else values / scale.to(values.device)

    def held_back(self) -> Any:
        if not self.scales_loss:
            return 0.0
        return sum((will_hold_back(self._scaler, each) for each in self._optimizers), 0.0)

    def compute_dtype(self) -> str | None:
        if self._dtype is not None:
            self._remove_probe()
            return str(self._dtype).removeprefix("torch.")
        if self._probe is None:
            self._probe = self._model.register_forward_pre_hook(self._observe)
        return None

    def switch_off(self) -> bool:
        if not self._is_off:
            self._is_off, self._dtype = True, None
            self._watching.close()
            if self.scales_loss:
                self.scales_loss = False
                half_precision.stop_scaling(self._scaler, self._switched)
            self._tell_trainer()
            half_precision.stop_autocast(self._model, self._device_type, self._switched)
        return not half_precision.keeps_half_weights(self._model)

    def when_switched_off(self, tell_trainer: Callable[[], None]) -> None:
        """For a trainer that enters autocast where a hook on the model comes too late."""
        self._tell_trainer = tell_trainer
        if self._is_off:  # A resumed run switches as it starts.
            tell_trainer()

    def before_forward(self, look: Callable[[], None]) -> None:
        def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                look()
                if self._is_off:
                    return half_precision.leave_autocast(self._device_type, module, args, kwargs)
            return None

        half_precision.call_before_forward(self._model, hook, self._watching)

    def release(self) -> None:
        self._remove_probe()
        self._watching.close()
        self._switched.close()

    def _remove_probe(self) -> None:
        if self._probe is not None:
            self._probe.remove()
            self._probe = None

    def _observe(self, model: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if torch.is_autocast_enabled(self._device_type):
            self._dtype = torch.get_autocast_dtype(self._device_type)
        else:
            self._dtype = max(model.parameters(), key=torch.Tensor.numel).dtype
