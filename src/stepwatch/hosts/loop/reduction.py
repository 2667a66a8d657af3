"""Holds back gradient reduction until an update's last micro-batch."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from stepwatch.hosts.pytorch import wrappers


class Reduction:
    """DDP decides in the forward pass whether to reduce, so this is set between micro-batches."""

    def __init__(self, model: nn.Module) -> None:
        self._reducers = list(_outermost_reducers(model))
        self._release = ExitStack()
        self.is_held = False

    @property
    def exists(self) -> bool:
        return bool(self._reducers)

    def hold(self, held: bool) -> None:
        if held == self.is_held or not self._reducers:
            return
        self.is_held = held
        if not held:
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
    else:
        for child in module.children():
            yield from _outermost_reducers(child)
