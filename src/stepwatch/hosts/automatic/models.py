"""Finds the model that an optimizer trains, although nothing leads from a weight to its module."""

import gc
import weakref
from collections.abc import Collection, Iterable

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from stepwatch.backends.torch import wrappers
from stepwatch.hosts.observed.calls import ModelCalls


class Candidates:
    """The modules that hold an optimizer's weights. The model is the one that the script calls."""

    def __init__(self) -> None:
        # Each lives as long as its module, which has it as a hook.
        self._calls: weakref.WeakSet[ModelCalls] = weakref.WeakSet()
        self._adoptions = register_module_module_registration_hook(self._note_wrapper)

    def add(self, parameters: Collection[Tensor]) -> None:
        """Looking at all objects takes a moment, so it is done only for unknown weights."""
        known = [each.module for each in self._calls]
        if not set(parameters) <= {each for module in known for each in _weights(module)}:
            for root in _roots_holding(parameters):
                self._hook_down_from(root, _weights(root) & set(parameters))

    def model_of(
        self, parameters: Collection[Tensor]
    ) -> tuple[nn.Module, ModelCalls | None] | None:
        """Return the model, and what has seen its latest forward pass."""
        wanted = set(parameters)
        called = [each for each in self._calls if each.has_seen_any]
        chosen = _outermost([each.module for each in called if wanted & _weights(each.module)])
        missing = wanted.difference(*map(_weights, chosen))
        chosen = _outermost(chosen + _roots_holding(missing)) if missing else chosen
        if len(chosen) > 1:
            order = {id(each): index for index, each in enumerate(parameters)}
            chosen.sort(key=lambda e: min(order.get(id(w), len(order)) for w in _weights(e)))
            return _named_by_class(chosen), None
        if not chosen:
            return None
        calls = ModelCalls.of(chosen[0])
        for each in (each for each in called if each.module is calls.module):
            calls.continue_from(each)
        return chosen[0], calls

    def close(self) -> None:
        self._adoptions.remove()
        for each in list(self._calls):
            each.close()

    def _hook_down_from(self, module: nn.Module, parameters: set[Tensor]) -> None:
        """The outermost module may be a mere holder, as an average of the weights is."""
        self._hook(module)
        for child in module.children():
            if parameters <= _weights(child):
                self._hook_down_from(child, parameters)

    def _hook(self, module: nn.Module) -> None:
        if all(each.module is not module for each in self._calls):
            self._calls.add(ModelCalls(module))

    def _note_wrapper(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if any(each.module is child for each in self._calls):
            self._hook(parent)


def _weights(module: nn.Module) -> set[Tensor]:
    return {each for _, each in wrappers.named_parameters(module)}


def _roots_holding(parameters: Collection[Tensor]) -> list[nn.Module]:
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    built = [each for each in modules if "_modules" in vars(each)]
    children = {id(child) for each in built for child in each._modules.values()}
    roots = [each for each in built if id(each) not in children]
    return _outermost([each for each in roots if not _weights(each).isdisjoint(parameters)])


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Leave out each module whose weights the larger ones have too."""
    kept: list[nn.Module] = []
    covered: set[Tensor] = set()
    for module in sorted(modules, key=lambda each: -sum(1 for _ in each.modules())):
        if not (weights := _weights(module)) <= covered:
            kept.append(module)
            covered |= weights
    return kept


def _named_by_class(modules: list[nn.Module]) -> nn.Module:
    names = [type(wrappers.unwrap(each)).__name__ for each in modules]
    if len(set(names)) < len(names):
        names = [f"{name}{index}" for index, name in enumerate(names)]
    return nn.ModuleDict(dict(zip(names, modules, strict=True)))
