"""A rank's parameters, buffers and optimizer state as they are in memory, by name.

A `state_dict` would not do: it is what a checkpoint holds, and may drop or alter any of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters, parameters_of
from stepwatch.backends.torch.state.digests import has_values

PARAMETER, BUFFER, OPTIMIZER = "parameter ", "buffer ", "optimizer "
"""The names start with these, and read well in a message."""

_SCALARS = (bool, int, float, str)


class Slot(NamedTuple):
    """The place of a value in a dict or a list."""

    container: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.container[self.key]


class LiveState:
    """Build a new one after anything may have added or replaced a tensor."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        weights.reshard(model)
        self.model = model
        self.optimizers = optimizers
        covered = Parameters(model, optimizers, "model")
        self.parameters = dict(zip(covered.names, covered.tensors, strict=True))
        self.names = dict(zip(covered.tensors, covered.names, strict=True))
        self.slots: dict[str, Slot] = {
            PARAMETER + name: Slot(self.parameters, name) for name in self.parameters
        }
        for path, module in wrappers.named_modules(model):
            for key in module._buffers:
                self.slots[f"{BUFFER}{path}{'.' * bool(path)}{key}"] = Slot(module._buffers, key)
        for prefix, states, owner in self.optimizer_entries():
            if owner in states:
                self.slots.update(leaves(prefix, states, owner))

    def optimizer_entries(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield the name, the optimizer's `state` and the key in it, of each possible entry."""
        for number, optimizer in enumerate(map(local_optimizer, self.optimizers)):
            for owner in dict.fromkeys([*parameters_of([optimizer]), *optimizer.state]):
                name = self.names.get(owner) if isinstance(owner, Tensor) else owner
                if name is not None:
                    yield f"{OPTIMIZER}{number} state {name}", optimizer.state, owner

    @property
    def tensors(self) -> dict[str, Tensor]:
        found = ((name, slot.value) for name, slot in self.slots.items())
        return {name: each for name, each in found if isinstance(each, Tensor) and has_values(each)}

    @property
    def scalars(self) -> dict[str, Any]:
        return {name: s.value for name, s in self.slots.items() if type(s.value) in _SCALARS}

    @property
    def frozen(self) -> list[str]:
        return [name for name, each in self.parameters.items() if not each.requires_grad]

    @property
    def groups(self) -> list[list[list[str]]]:
        """The names in each parameter group of each optimizer."""
        return [
            [[self.names[each] for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """A `ZeroRedundancyOptimizer` keeps this rank's state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def leaves(name: str, container: Any, key: Any) -> Iterator[tuple[str, Slot]]:
    value = container[key]
    if isinstance(value, Mapping | list | tuple):
        for inner in list(value) if isinstance(value, Mapping) else range(len(value)):
            if isinstance(inner, int | str):
                yield from leaves(f"{name}/{inner}", value, inner)
    else:
        yield name, Slot(container, key)
