"""Measures the magnitude of each module's output."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.api.host import Activations, Statistic
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.gradients import accurate_norms, elements
from stepwatch.backends.torch.weights import local
from stepwatch.backends.torch.wrappers import is_in_backward


class TorchActivationProbe:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._activations: dict[int, ActivationHooks] = {}

    def release(self) -> None:
        while self._activations:
            self._activations.popitem()[1].release()

    def module_names(self) -> list[str]:
        return [name for name, _ in _named_modules(self._model)]

    def watch(self, owner: object, names: Collection[str]) -> None:
        if id(owner) not in self._activations:
            modules = {name: each for name, each in _named_modules(self._model) if name in names}
            self._activations[id(owner)] = ActivationHooks(modules)

    def pause(self, is_paused: bool) -> None:
        for hooks in self._activations.values():
            hooks.is_paused = is_paused

    def take(self, owner: object) -> Activations | None:
        hooks = self._activations.pop(id(owner))
        hooks.release()
        return hooks.result()


class ActivationHooks:
    """The forward hooks and their measurements, for one step."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._calls: list[tuple[str, Tensor, Tensor, int]] = []
        self._hooks = ExitStack()
        self.is_paused = False
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(self._measure, name)
                self._hooks.enter_context(module.register_forward_hook(hook))

    def release(self) -> None:
        self._hooks.close()

    def result(self) -> Activations | None:
        if not self._calls:
            return None
        device = self._calls[0][1].device
        by_module: dict[str, list[int]] = {}
        for index, (name, *_) in enumerate(self._calls):
            by_module.setdefault(name, []).append(index)
        norms = [norm.to(device) for _, norm, _, _ in self._calls]
        largest = [most.to(device) for _, _, most, _ in self._calls]
        rms = torch.stack(
            [
                functools.reduce(torch.hypot, (norms[each] for each in calls))
                / math.sqrt(sum(self._calls[each][3] for each in calls))
                for calls in by_module.values()
            ]
        )
        most = torch.stack(
            [
                functools.reduce(torch.maximum, (largest[each] for each in calls))
                for calls in by_module.values()
            ]
        )
        names = tuple(by_module)
        return Activations(
            Statistic(names, rms, None),
            Statistic(names, most, None),
            [name for name, *_ in self._calls],
            torch.stack(largest),
        )

    def _measure(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.is_paused:
            return
        if is_in_backward():
            return  # Activation checkpointing calls a module again during the backward pass.
        found = _first_floats(output)
        if found is None:
            return
        values = elements(local(found.detach()))
        if values.numel():
            values = values.float() if values.dtype.itemsize == 1 else values
            wide = torch.promote_types(values.dtype, torch.float32)
            norm = accurate_norms([values])[0].to(wide)
            most = torch.linalg.vector_norm(values, math.inf).to(wide)
            self._calls.append((name, norm, most, values.numel()))


def _first_floats(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = map(_first_floats, output) if isinstance(output, list | tuple) else ()
    return next((each for each in parts if each is not None), None)


def _named_modules(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if wrappers.is_wrapped_child(parent, name):
            yield from _named_modules(child, prefix)
        else:
            yield prefix + name, child
            yield from _named_modules(child, f"{prefix}{name}.")
