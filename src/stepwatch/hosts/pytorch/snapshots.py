"""Copies of one rank's training state in host memory."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwatch.hosts.pytorch.parameters import Parameters
from stepwatch.hosts.pytorch.weights import local


class Snapshot(NamedTuple):
    weights: list[tuple[Tensor, Tensor]]
    """Each live parameter with its copy."""
    buffers: dict[str, Tensor]
    optimizer_states: list[dict[Tensor, dict[str, Any]]]


class _Held(NamedTuple):
    live: Tensor
    copy: Tensor


class TorchSnapshots:
    """Each rank copies the shards it holds and writes them back in place, with no collective."""

    def __init__(self, parameters: Parameters, optimizers: Sequence[Optimizer]) -> None:
        self._parameters = parameters
        self._optimizers = optimizers

    @torch.no_grad()
    def take(self) -> Snapshot:
        return Snapshot(
            [(tensor, _to_host(tensor)) for tensor in self._parameters.tensors],
            {name: _to_host(buffer) for name, buffer in self._parameters.model.named_buffers()},
            [
                {
                    parameter: {key: _hold(value) for key, value in state.items()}
                    for parameter, state in optimizer.state.items()
                }
                for optimizer in self._optimizers
            ],
        )

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        for live, held in snapshot.weights:
            local(live).copy_(held)
        for name, buffer in self._parameters.model.named_buffers():
            held = snapshot.buffers.get(name, local(buffer))
            # A buffer that has changed shape is a cache, which its module rebuilds.
            if held.shape == local(buffer).shape:
                local(buffer).copy_(held)
        for optimizer, states in zip(self._optimizers, snapshot.optimizer_states, strict=True):
            optimizer.state.clear()
            for parameter, state in states.items():
                optimizer.state[parameter] = {key: _put_back(held) for key, held in state.items()}


def _to_host(tensor: Tensor) -> Tensor:
    return local(tensor).to("cpu", copy=True)


def _hold(value: Any) -> Any:
    return _Held(value, _to_host(value)) if isinstance(value, Tensor) else copy.deepcopy(value)


def _put_back(held: Any) -> Any:
    if not isinstance(held, _Held):
        return copy.deepcopy(held)
    local(held.live).copy_(held.copy)
    return held.live
