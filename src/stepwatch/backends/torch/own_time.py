"""Times one rank's own computation, without its waits for other ranks."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from stepwatch.api.clock import Phase
from stepwatch.backends.torch import wrappers

_OWN_PHASES = ("forward", "optimizer", "between")


class TorchOwnTime:
    """Excludes the collectives that DDP and FSDP run inside the forward and backward passes.

    A backward pass counts until the first layer has its gradient, after which DDP waits. Under FSDP
    the whole backward pass waits, so it does not count. On CUDA the times come from device events.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._hooks = ExitStack()
        self._spans: list[tuple[Any, Any]] = []
        self._phase: Phase = "idle"
        self._since: Any = None

    def start(self) -> None:
        points = list(_sync_points(self._model))
        for outer, inner in points:
            self._hooks.enter_context(outer.register_forward_pre_hook(self._pause, prepend=True))
            self._hooks.enter_context(inner.register_forward_pre_hook(self._resume))
        first = next((each for each in self._model.parameters() if each.requires_grad), None)
        is_unsharded = all(wrappers.is_ddp(outer) for outer, _ in points)
        if first is not None and is_unsharded and not nn.parameter.is_lazy(first):
            self._hooks.enter_context(first.register_post_accumulate_grad_hook(self._on_gradient))

    def enter(self, phase: Phase) -> None:
        now = self._now()
        if self._phase in _OWN_PHASES:
            self._count_until(now)
        self._phase, self._since = phase, now

    def lap(self) -> float:
        spans, self._spans = self._spans, []
        if self._device.type != "cuda":
            return float(sum(end - start for start, end in spans))
        for _, end in spans:
            end.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in spans) / 1000)

    def release(self) -> None:
        self._hooks.close()

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def _count_until(self, now: Any) -> None:
        if self._since is not None:
            self._spans.append((self._since, now))
        self._since = now

    def _pause(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._phase in _OWN_PHASES:
            self._count_until(self._now())

    def _resume(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._phase in _OWN_PHASES:
            self._since = self._now()

    def _on_gradient(self, _: Any) -> None:
        if not torch.compiler.is_compiling() and self._phase == "backward":
            self._count_until(self._now())


def _sync_points(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield pairs of modules. A wrapper broadcasts or gathers between their forward pre-hooks."""
    module: Any
    for module in model.modules():
        if wrappers.is_fsdp2(module):
            yield module, module
        elif wrappers.is_ddp(module) or wrappers.is_fsdp1(module):
            yield module, module.module
