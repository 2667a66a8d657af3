"""Measures the magnitude of each module's output, and of its attention logits."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from stepwatch.api.inspection import Activations
from stepwatch.api.optimization import Statistic
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.inspection.attention import AttentionLogits
from stepwatch.backends.torch.norms import accurate_norms, elements
from stepwatch.backends.torch.weights import local
from stepwatch.backends.torch.wrappers import is_in_backward
from stepwatch.utils.patches import Transient, hide_transients

_HEADS = (nn.Linear, nn.modules.conv._ConvNd)


class TorchActivationProbe:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._activations: dict[int, ActivationHooks] = {}

    def release(self) -> None:
        while self._activations:
            self._activations.popitem()[1].release()

    def module_names(self) -> list[str]:
        return [name for name, _ in _named_modules(self._model)]

    def compiled_blocks(self) -> list[str]:
        return [name for name, each in _visible(self._model) if _is_opaque(each)]

    def may_recompile(self) -> bool:
        modules = self._model.modules()
        return wrappers.compiled_graphs() > 0 or any(map(wrappers.is_compiled, modules))

    def watch(self, owner: object, names: Collection[str]) -> None:
        if id(owner) not in self._activations:
            self._activations[id(owner)] = ActivationHooks(dict(_visible(self._model)), set(names))

    def pause(self, is_paused: bool) -> None:
        for hooks in self._activations.values():
            hooks.is_paused = is_paused

    def take(self, owner: object) -> Activations | None:
        hooks = self._activations.pop(id(owner))
        hooks.release()
        return hooks.result()


class ActivationHooks:
    """The forward hooks and their measurements, for one step."""

    def __init__(self, modules: Mapping[str, nn.Module], names: Collection[str]) -> None:
        self._calls: list[tuple[str, Tensor, Tensor, int]] = []
        self._logits: dict[str, list[Tensor]] = {}
        self._head: str | None = None
        self._names = names
        self._open: list[str] = []
        """The modules whose forward pass is running, outermost first."""
        self._attention = AttentionLogits(self._note_logit)
        self._hooks = ExitStack()
        self.is_paused = False
        # A compiled function that is no module may run anywhere.
        is_anywhere = wrappers.compiled_graphs() and not any(map(_is_opaque, modules.values()))
        for name, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule) or wrappers.is_compiled_in_place(module):
                continue
            self._hooks.callback(hide_transients(module._forward_hooks))
            # A mode that is active around compiled code would recompile it.
            if not is_anywhere and not any(map(wrappers.is_compiled, module.modules())):
                self._hooks.callback(hide_transients(module._forward_pre_hooks))
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                self._hooks.enter_context(module.register_forward_pre_hook(Transient(enter)))
                handle = module.register_forward_hook(Transient(leave), always_call=True)
                self._hooks.enter_context(handle)
            if name in names:
                measure = Transient(functools.partial(self._measure, name))
                self._hooks.enter_context(module.register_forward_hook(measure))

    def release(self) -> None:
        self._hooks.close()
        while self._open:  # After Ctrl-C in a forward pass.
            self._leave(self._open[-1])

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
            self._largest_logits(device),
            self._head,
        )

    def _largest_logits(self, device: torch.device) -> Statistic | None:
        values = [torch.stack(each).amax().to(device) for each in self._logits.values()]
        return Statistic(tuple(self._logits), torch.stack(values), None) if values else None

    def _enter(self, name: str, *_: Any) -> None:
        if torch.compiler.is_compiling() or self.is_paused or is_in_backward():
            return
        if not self._open:
            self._attention.__enter__()  # type: ignore[no-untyped-call]
        self._open.append(name)

    def _leave(self, name: str, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._open and self._open[-1] == name:
            self._open.pop()
            if not self._open:
                self._attention.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _note_logit(self, largest: Tensor) -> None:
        if any(name in self._names for name in self._open) or self._open == [""]:
            self._logits.setdefault(self._open[-1] or "model", []).append(largest)

    def _measure(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or self.is_paused:
            return
        if is_in_backward():
            return  # Activation checkpointing calls a module again during the backward pass.
        found = _first_floats(output)
        if found is None or torch._C._functorch.is_functorch_wrapped_tensor(found):
            return
        self._head = name if isinstance(module, _HEADS) else self._head
        with _disable_current_modes():  # Selective checkpointing counts the operations.
            self._add(name, elements(local(found.detach())))

    def _add(self, name: str, values: Tensor) -> None:
        if values.numel():
            values = values.float() if values.dtype.itemsize == 1 else values
            wide = torch.promote_types(values.dtype, torch.float32)
            norm = accurate_norms([values])[0].to(wide)
            least, most = torch.aminmax(values)  # On a CPU, ten times as fast as the inf-norm.
            most = torch.maximum(-least, most).to(wide)
            self._calls.append((name, norm, most, values.numel()))


def _first_floats(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, Mapping):
        output = list(output.values())
    parts = map(_first_floats, output) if isinstance(output, list | tuple) else ()
    return next((each for each in parts if each is not None), None)


def _is_opaque(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or any(
        map(wrappers.is_compiled, wrappers.layers(module))
    )


def _visible(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules down to the compiled ones, whose outputs are all that can be seen."""
    yield name, module
    if not _is_opaque(module):
        for key, child in wrappers.unwrap(module).named_children():
            yield from _visible(child, f"{name}.{key}" if name else key)


def _named_modules(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if wrappers.is_wrapped_child(parent, name):
            yield from _named_modules(child, prefix)
        else:
            yield prefix + name, child
            yield from _named_modules(child, f"{prefix}{name}.")
