"""Every patch that following an unchanged loop puts on torch, which has no hook for these calls.

Several runs may intercept one function, and end in any order. So an interception that has ended
passes calls straight on, and is taken out once nothing lies on top of it.
"""

import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad

from stepwatch.utils.patches import without_transients

Around = Callable[..., Any]
"""Is called with the original function, and then with that function's arguments."""

_ABSENT = object()


class _Patch:
    def __init__(
        self,
        owner: Any,
        name: str,
        around: Around,
        *,
        is_bound: bool = False,
        is_eager: bool = False,
    ) -> None:
        """With `is_eager`, compiled code breaks its graph for the call, and does not pass by."""
        self.around: Around | None = around
        self._owner, self._name = owner, name
        self._before = vars(owner).get(name, _ABSENT)
        original = getattr(owner, name)

        # The attributes of a function that dynamo has wrapped would lead it past this one.
        @functools.wraps(getattr(original, "__func__", original), updated=["__dict__"] * is_bound)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            args = args[1:] if is_bound else args
            if torch.compiler.is_compiling() and not (is_bound or is_eager):
                return original(*args, **kwargs)
            around = self.around
            return around(original, *args, **kwargs) if around else original(*args, **kwargs)

        if is_eager:
            intercepted = torch.compiler.disable(intercepted)
        vars(intercepted)["stepwatch_patch"] = self
        # A scheduler that is built later needs a real method.
        self._installed = MethodType(intercepted, owner) if is_bound else intercepted
        setattr(owner, name, self._installed)

    def undo(self) -> None:
        self.around = None
        patch: _Patch | None = self
        while patch and not patch.around and vars(self._owner).get(self._name) is patch._installed:
            if patch._before is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, patch._before)
            patch = getattr(patch._before, "stepwatch_patch", None)


class Interception:
    def __init__(self) -> None:
        self._patches: list[_Patch] = []

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def function(self, owner: Any, name: str, around: Around) -> None:
        """Intercept a module's function or a class's method. Compiled code is left as it is."""
        self._patches.append(_Patch(owner, name, around))

    def backward(self, around: Around) -> None:
        """`Tensor.backward` looks this function up on each call."""
        self._patches.append(_Patch(torch.autograd, "backward", around, is_eager=True))

    def clipping(self, around_norm: Around, around_clip: Around) -> None:
        """Intercept the two halves of `clip_grad_norm_`, since a script may have imported that."""
        for name, around in (
            ("get_total_norm", around_norm),
            ("clip_grads_with_norm_", around_clip),
        ):
            self.function(clip_grad, f"_{name}", around)
            self.function(torch.nn.utils, name, around)

    def scalers(self, around_scale: Around, around_step: Around) -> None:
        for cls in _with_subclasses(GradScaler):
            for name, around in (("scale", around_scale), ("step", around_step)):
                if name in vars(cls):
                    self._patches.append(_Patch(cls, name, around, is_eager=True))

    def scripting(self) -> None:
        self.function(torch.jit, "script", _around_scripting)

    def method(self, instance: Any, name: str, around: Around) -> None:
        """An optimizer has hooks around `step`, but they cannot leave the step out."""
        self._patches.append(_Patch(instance, name, around, is_bound=True))

    def iteration(self, loader: Any, around: Callable[[Callable[[], Any]], Any]) -> None:
        """Python looks `__iter__` up on the class, so other loaders pass through this too."""

        def for_loader(original: Callable[[Any], Any], instance: Any) -> Any:
            is_ours = instance is loader
            return around(lambda: original(instance)) if is_ours else original(instance)

        self.function(type(loader), "__iter__", for_loader)


def _with_subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for each in cls.__subclasses__():
        yield from _with_subclasses(each)


def _around_scripting(script: Callable[..., Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript would try to compile our hooks, which stay until the program ends."""
    modules = obj.modules() if isinstance(obj, nn.Module) else ()
    tables = (table for each in modules for table in (each._forward_pre_hooks, each._forward_hooks))
    with without_transients(tables):
        return script(obj, *args, **kwargs)
