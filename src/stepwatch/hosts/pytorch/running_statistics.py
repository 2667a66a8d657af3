"""Takes back what a step's forward passes did to a model's buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.hosts.pytorch.parameters import Parameters
from stepwatch.hosts.pytorch.weights import local


class RunningStatistics:
    """Keeps a copy, on their device, of the buffers that belong to the model's state."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._covered: object = None
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._kept: list[tuple[dict[str, Any], str, Tensor]] = []
        self._kinds: list[object] = []
        self._copies: list[Tensor] = []

    def keep(self) -> None:
        if self._covered is not self._parameters.tensors:  # The model may have gained modules.
            self._covered = self._parameters.tensors
            self._slots = [
                (module._buffers, name)
                for module in self._parameters.model.modules()
                for name in module._buffers
                if name not in module._non_persistent_buffers_set
            ]
        if self._slots:
            self._copy()

    # A buffer may have been made in inference mode, and could not be written to outside it.
    @torch.inference_mode()
    def put_back(self) -> None:
        for (buffers, name, buffer), copy in zip(self._kept, self._copies, strict=True):
            buffers[name] = buffer  # A module may assign a new tensor instead of updating its own.
            piece = local(buffer)
            (piece if piece.shape == copy.shape else piece.resize_(copy.shape)).copy_(copy)

    @torch.no_grad()
    def _copy(self) -> None:
        self._kept = [
            (buffers, name, buffer)
            for buffers, name in self._slots
            if (buffer := buffers.get(name)) is not None
            and not nn.parameter.is_lazy(buffer)
            and buffer.layout is torch.strided
        ]
        pieces = [local(buffer) for _, _, buffer in self._kept]
        kinds: list[object] = [(each.shape, each.dtype, each.device) for each in pieces]
        if kinds != self._kinds:
            self._kinds, self._copies = kinds, [each.clone() for each in pieces]
        elif pieces:
            torch._foreach_copy_(self._copies, pieces)
