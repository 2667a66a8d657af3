"""Notes the calls of a model, which tell a loop's batches where its loader is not known."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from stepwatch.backends.torch import wrappers
from stepwatch.utils.patches import Transient, hide_transients


class ModelCalls:
    """Holds the inputs of the latest forward pass with gradients, until its backward pass.

    Attributes:
        count: The number of such passes since `take`.
        listener: Is told of every call: its inputs, and whether it looks like an evaluation.
    """

    def __init__(self, module: nn.Module) -> None:
        self.count = 0
        self.has_seen_any = False
        self.listener: Callable[[Any, bool], None] = lambda inputs, evaluates: None
        self._inputs: Any = None
        self._was_training = True
        self.module = module
        self._hook = ExitStack()
        if not isinstance(self.module, torch.jit.ScriptModule):
            self._hook.callback(hide_transients(self.module._forward_pre_hooks))
            hook = Transient(self._note)
            self._hook.enter_context(self.module.register_forward_pre_hook(hook, with_kwargs=True))

    @classmethod
    def of(cls, model: nn.Module) -> "ModelCalls":
        """Hook the innermost layer, which an evaluation may call, unless it is compiled."""
        layers = list(wrappers.layers(model))
        return cls(next(filter(wrappers.is_compiled, layers), layers[-1]))

    def continue_from(self, other: "ModelCalls") -> None:
        self._inputs, self.count, self.has_seen_any = other._inputs, other.count, True
        self._was_training = other._was_training

    def note(self, batch: Any) -> None:
        """Say what the next backward pass is of, where the model's own calls do not."""
        self._inputs, self.count = batch, 1

    def take(self) -> Any:
        """Return the batch. `None` if the model was called several times, as on two views."""
        inputs, count, self._inputs, self.count = self._inputs, self.count, None, 0
        return inputs if count == 1 else None

    def close(self) -> None:
        self._hook.close()
        self._inputs = None

    def _note(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or wrappers.is_in_backward():
            return
        inputs = (*args, kwargs) if args and kwargs else kwargs or args
        is_training = module.training
        if torch.is_grad_enabled():
            # An evaluation without `no_grad` leaves passes that no backward pass follows.
            self.count = self.count + 1 if is_training == self._was_training else 1
            self._inputs, self._was_training, self.has_seen_any = inputs, is_training, True
        self.listener(inputs, not (is_training or torch.is_grad_enabled()))
