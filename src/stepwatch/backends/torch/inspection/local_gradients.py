"""A rank's own gradients, measured before they are reduced over ranks."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.norms import accurate_norms
from stepwatch.backends.torch.weights import local


class LocalGradients:
    """Reads `.grad` right after each accumulation, which is before DDP or FSDP2 reduces it.

    That is the rank's full gradient, as long as earlier micro-batches were not reduced. If they
    were, this class accumulates its own copies, which takes the memory of one more set of
    gradients.
    """

    def __init__(self, model: nn.Module, *, accumulates: bool) -> None:
        self._model = model
        self._is_sharded = any(map(wrappers.is_fsdp2, model.modules()))
        self._ddp: Any = next(filter(wrappers.is_ddp, model.modules()), None)
        self._adds_up = self._is_sharded and accumulates
        self._hooks = ExitStack()
        self._watched: set[Tensor] = set()
        self._gathered: dict[str, Tensor] = {}
        """FSDP2's unsharded parameters, which it computes with and reuses between steps."""
        self._found: dict[str, Tensor] = {}
        self._reduced: set[str] = set()
        self._is_mixed = False

    def watch(self, parameters: dict[str, Tensor]) -> None:
        self.release()
        if any(map(wrappers.is_fsdp1, self._model.modules())):
            return
        for name, parameter in parameters.items():
            if self._is_sharded and wrappers.is_dtensor(parameter):
                if name in self._gathered:
                    self._watch(name, self._gathered[name])
            else:
                self._watch(name, parameter)
        if self._is_sharded:
            self._watch_unsharded(parameters)

    def norms(self) -> dict[str, Tensor]:
        found, is_mixed = self._found, self._is_mixed
        if self._adds_up and found:
            found = dict(zip(found, accurate_norms(list(found.values())), strict=True))
        self.release()
        self._adds_up |= is_mixed  # Too late for this step.
        return {} if is_mixed else found

    def release(self) -> None:
        self._hooks.close()
        self._watched, self._found, self._reduced, self._is_mixed = set(), {}, set(), False

    def _watch(self, name: str, parameter: Tensor) -> None:
        if parameter in self._watched or not parameter.requires_grad:
            return
        self._watched.add(parameter)
        if self._adds_up:
            handle = parameter.register_hook(functools.partial(self._add, name))
        else:
            handle = parameter.register_post_accumulate_grad_hook(
                functools.partial(self._measure, name)
            )
        self._hooks.enter_context(handle)

    def _watch_unsharded(self, parameters: dict[str, Tensor]) -> None:
        names = {parameter: name for name, parameter in parameters.items()}

        def after_gather(places: Sequence[tuple[nn.Module, str, Tensor]], *_: Any) -> None:
            if torch.compiler.is_compiling():
                return
            for owner, attribute, shard in places:
                current = owner._parameters[attribute]
                if current is not None and current is not shard:
                    self._gathered[names[shard]] = current
                    self._watch(names[shard], current)

        for unit in filter(wrappers.is_fsdp2, self._model.modules()):
            places = [
                (owner, attribute, parameter)
                for owner in unit.modules()
                for attribute, parameter in owner._parameters.items()
                if parameter is not None and parameter in names
            ]
            hook = functools.partial(after_gather, places)
            self._hooks.enter_context(unit.register_forward_pre_hook(hook))

    @torch.no_grad()
    def _measure(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        self._is_mixed |= name in self._reduced
        if self._is_sharded or (self._ddp and self._ddp.require_forward_param_sync):
            self._reduced.add(name)
        self._found[name] = accurate_norms([local(parameter.grad)])[0]

    @torch.no_grad()
    def _add(self, name: str, grad: Tensor) -> None:
        piece = local(grad)
        if name in self._found:
            self._found[name] += piece
        else:
            self._found[name] = piece.to(torch.promote_types(piece.dtype, torch.float32), copy=True)
