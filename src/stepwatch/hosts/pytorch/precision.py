"""Finds out which dtype a model computes in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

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
            self.release()
            return str(self._dtype).removeprefix("torch.")
        if self._probe is None:
            self._probe = self._model.register_forward_pre_hook(self._observe)
        return None

    def release(self) -> None:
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
