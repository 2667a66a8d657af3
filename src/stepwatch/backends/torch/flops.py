"""Counts FLOPs with torch's counter, on a copy of the model that holds no data.

The counter changes how some operators run and switches compilation off, so counting a real step
would change the run.
"""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.wrappers import is_in_backward
from stepwatch.utils.errors import UnsupportedError

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class TorchFlops:
    """Records the outermost module calls, since a Lightning step may never call the root module."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks: list[RemovableHandle] = []
        self._calls: list[tuple[nn.Module, Any, Any]] = []
        self._depth = 0

    def record(self) -> None:
        self._calls, self._depth = [], 0
        for module in _outside_compiled(self._model):
            self._hooks += [
                module.register_forward_pre_hook(self._enter, with_kwargs=True),
                module.register_forward_hook(self._leave, always_call=True),
            ]

    def count(self) -> float:
        calls = self._calls
        self.release()
        if any(wrappers.is_fsdp1(m) or wrappers.is_fsdp2(m) for m in self._model.modules()) or any(
            wrappers.is_dtensor(parameter) for parameter in self._model.parameters()
        ):
            raise UnsupportedError("a sharded model cannot be copied for counting")
        if not calls:
            raise UnsupportedError("no call of the model was seen, as happens inside compiled code")
        return sum(_count(wrappers.unwrap(module), args, kwargs) for module, args, kwargs in calls)

    def release(self) -> None:
        self._calls = []
        while self._hooks:
            self._hooks.pop().remove()

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not self._depth and torch.is_grad_enabled() and not is_in_backward():
            self._calls.append((module, args, kwargs))
        self._depth += 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._depth -= 1


def _outside_compiled(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    yield module
    for name, child in module.named_children():
        if name != "_orig_mod":
            yield from _outside_compiled(child)


def _count(module: nn.Module, args: Any, kwargs: Any) -> int:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils.flop_counter import FlopCounterMode

    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def as_fake(tensor: Tensor) -> Tensor:
        return fake.from_tensor(tensor.detach()).requires_grad_(tensor.requires_grad)

    copied: dict[int, Any] = {
        id(t): as_fake(t) for t in chain(module.parameters(), module.buffers())
    }
    for part in module.modules():
        # The user's hooks must not fire for a pass that never happened.
        copied |= {id(getattr(part, table)): {} for table in _HOOK_TABLES}
    twin = copy.deepcopy(module, copied)
    for part in twin.modules():
        # A trainer's autocast wrapper is bound to the real module.
        if "_original_forward" in vars(part):
            del part.forward
    args, kwargs = tree_map_only(Tensor, as_fake, (args, kwargs))

    counter = FlopCounterMode(display=False, custom_mapping=_cpu_attention_formulas())
    with fake, counter, torch.enable_grad():
        output = twin(*args, **kwargs)
        sums = [t.sum() for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
        torch.autograd.backward(sums)
    return counter.get_total_flops()


def _cpu_attention_formulas() -> dict[Any, Any]:
    """torch has formulas for its GPU attention kernels only."""
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda *shapes, **_: sdpa_flop_count(*shapes[:3])
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda *shapes, **_: sdpa_backward_flop_count(*shapes[:4])
        ),
    }
