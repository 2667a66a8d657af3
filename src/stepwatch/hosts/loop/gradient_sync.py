"""Holds back the reduction of gradients while they accumulate."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from stepwatch.backends.torch import wrappers


class GradientSync:
    """Turns gradient reduction off for all but the last micro-batch of an update.

    DDP decides in the forward pass whether to reduce, so this is set between micro-batches.
    """

    def __init__(self, model: nn.Module, defers: bool | None) -> None:
        """With `None`, only DDP defers. FSDP would hold the whole gradient on every rank."""
        found = list(_outermost_reducers(model))
        self._reducers = [e for e in found if (wrappers.is_ddp(e) if defers is None else defers)]
        self._is_deepspeed = wrappers.is_deepspeed(model)
        self._release = ExitStack()
        self.is_deferred = False

    @property
    def exists(self) -> bool:
        return bool(self._reducers) or self._is_deepspeed

    def defer(self, deferred: bool) -> None:
        if deferred == self.is_deferred or not self._reducers:
            return
        self.is_deferred = deferred
        if not deferred:
            self._release.close()
            return
        for module in self._reducers:
            if wrappers.is_fsdp2(module):
                module.set_requires_gradient_sync(False)
                self._release.callback(module.set_requires_gradient_sync, True)
            else:
                self._release.enter_context(module.no_sync())


def _outermost_reducers(module: nn.Module) -> Iterator[Any]:
    if wrappers.is_ddp(module) or wrappers.is_fsdp1(module) or wrappers.is_fsdp2(module):
        yield module
        return
    children = dict(module.named_children())
    # A wrapper may also keep the module that is inside its other child.
    wrapped = [child for name, child in children.items() if wrappers.is_wrapped_child(module, name)]
    for child in wrapped[:1] or children.values():
        yield from _outermost_reducers(child)
