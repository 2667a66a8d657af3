"""Copies of one rank's training state in CPU memory."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.running_statistics import RunningStatistics
from stepwatch.backends.torch.state.live_state import local_optimizer
from stepwatch.backends.torch.weights import local, reshard

_SAMPLE = 1024
_SCHEDULED = ("params", "param_names", "lr", "initial_lr", "momentum", "betas", "weight_decay")


class _Copy:
    """A tensor's values in CPU memory. For a sharded tensor, only this rank's shard."""

    def __init__(self, tensor: Tensor, *, in_place: bool = False) -> None:
        self.copy = local(tensor).detach().to("cpu", copy=True)
        self._device = tensor.device
        self._live = tensor if in_place or wrappers.is_dtensor(tensor) else None

    def put_back(self) -> Tensor:
        if self._live is None:
            return self.copy.to(self._device, copy=True)
        local(self._live).copy_(self.copy)
        return self._live


class Snapshot(NamedTuple):
    weights: dict[Tensor, _Copy]
    buffers: dict[str, _Copy]
    optimizer_states: list[dict[Tensor, Any]]
    groups: list[list[dict[str, Any]]]
    extras: dict[str, Any]


class TorchSnapshots:
    """Each rank copies and restores its own shards, without a collective."""

    def __init__(
        self, parameters: Parameters, optimizers: Sequence[Optimizer], extras: Mapping[str, Any]
    ) -> None:
        self._parameters = parameters
        self._optimizers = list(map(local_optimizer, optimizers))
        self.extras = dict(extras)
        self._frozen: dict[Tensor, _Copy] = {}
        self._statistics = RunningStatistics(parameters)

    def include(self, part: Any) -> None:
        self.extras[f"stepwatch/{len(self.extras)}"] = part

    def keep_running_statistics(self) -> None:
        self._statistics.keep()

    def put_back_running_statistics(self, condition: Tensor | None = None) -> None:
        self._statistics.put_back(condition)

    def size_bytes(self, count: int) -> int:
        shared = [each for each in self._weights() if not each.requires_grad]
        own = [each for each in self._weights() if each.requires_grad]
        own += self._parameters.model.buffers()
        for optimizer in self._optimizers:
            own += _tensors_in(optimizer.state)
        for each in self.extras.values():
            own += _tensors_in(each.state_dict())
        return _size(shared) + count * _size(own)

    @torch.no_grad()
    def take(self) -> Snapshot | None:
        weights, buffers = self._weights(), dict(self._parameters.model.named_buffers())
        if any(map(nn.parameter.is_lazy, [*weights, *buffers.values()])):
            return None
        return Snapshot(
            {each: _Copy(each) if each.requires_grad else self._shared(each) for each in weights},
            {name: _Copy(buffer) for name, buffer in buffers.items()},
            # In place, since a captured or compiled optimizer holds on to the addresses.
            [
                _converted(dict(each.state), Tensor, partial(_Copy, in_place=True))
                for each in self._optimizers
            ],
            [_converted(_group_states(each), Tensor, _Copy) for each in self._optimizers],
            {
                name: _converted(each.state_dict(), Tensor, _Copy)
                for name, each in self.extras.items()
            },
        )

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        reshard(self._parameters.model)
        for live, saved in snapshot.weights.items():
            local(live).copy_(saved.copy)
        with torch.inference_mode():  # A buffer may have been created in inference mode.
            for name, buffer in self._parameters.model.named_buffers():
                kept = snapshot.buffers.get(name)
                # A buffer that has changed shape is a cache, which its module rebuilds.
                if kept is not None and kept.copy.shape == local(buffer).shape:
                    local(buffer).copy_(kept.copy)
        for optimizer, states in zip(self._optimizers, snapshot.optimizer_states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_converted(states, _Copy, _Copy.put_back))
        for optimizer, groups in zip(self._optimizers, snapshot.groups, strict=True):
            for group, saved_group in zip(optimizer.param_groups, groups, strict=False):
                group.update(_converted(saved_group, _Copy, _Copy.put_back))
        for name, state in snapshot.extras.items():
            self.extras[name].load_state_dict(_converted(state, _Copy, _Copy.put_back))
        self._statistics.keep()

    def _weights(self) -> list[Tensor]:
        reshard(self._parameters.model)
        return list(dict.fromkeys([*self._parameters.tensors, *self._parameters.unoptimized]))

    def _shared(self, frozen: Tensor) -> _Copy:
        """Share a frozen weight between snapshots, unless it has changed, as an EMA weight does."""
        saved = self._frozen.get(frozen)
        if saved is None or not torch.equal(_sample(saved.copy), _sample(local(frozen))):
            saved = self._frozen[frozen] = _Copy(frozen)
        return saved


def _group_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the state in `param_groups`. torch keeps only settings there, but others keep more."""
    groups = [] if type(optimizer).__module__.startswith("torch.") else optimizer.param_groups
    return [{key: group[key] for key in group if key not in _SCHEDULED} for group in groups]


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE)].cpu()


def _size(tensors: Sequence[Tensor]) -> int:
    pieces = (local(each) for each in tensors if not nn.parameter.is_lazy(each))
    return sum(each.numel() * each.element_size() for each in pieces)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Return a deep copy, with `convert` applied to each `kind`. Keys stay the same objects."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _converted(item, kind, convert)
        return result
    if type(value) in (list, tuple):
        return type(value)(_converted(item, kind, convert) for item in value)
    if type(value) is deque:
        return deque((_converted(item, kind, convert) for item in value), value.maxlen)
    return copy.deepcopy(value)
