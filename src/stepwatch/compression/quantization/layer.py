"""One linear layer under torchao's fake quantization, and its conversion."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.qat import QATConfig

_PARTS = ("activation_fake_quantizer", "weight_fake_quantizer")


def is_quantizable(module: nn.Module) -> bool:
    """Exclude layers whose weight other code reads: a subclass's forward, or torch's attention."""
    return (
        isinstance(module, nn.Linear)
        and type(module).forward is nn.Linear.forward
        and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and "weight" in module._parameters
        and module.in_features > 1
    )


def make_config(bits: int, group_size: int | None, *, quantizes_inputs: bool) -> Any:
    cls = Int8DynamicActivationIntxWeightConfig if quantizes_inputs else IntxWeightOnlyConfig
    return cls(getattr(torch, f"int{bits}"), PerGroup(group_size) if group_size else PerAxis(0))


class FakeQuantization:
    """Adds torchao's fake quantizers to a layer, which keeps its parameters and `state_dict`.

    torchao itself would replace the module, which would detach it from FSDP and from hooks.
    """

    def __init__(self, layer: nn.Linear, config: Any) -> None:
        prepared = nn.Sequential(nn.Linear(layer.in_features, 1, device="meta"))
        quantize_(prepared, QATConfig(config, step="prepare"))
        self._layer = layer
        self._own_forward = vars(layer).get("forward")
        for name in _PARTS:
            setattr(layer, name, getattr(prepared[0], name))
        layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]
        # Any hook disables TransformerEncoderLayer's fused kernel, which would bypass `forward`.
        self._hook = layer.register_forward_pre_hook(_do_nothing)

    def remove(self) -> None:
        self._hook.remove()
        for name in (*_PARTS, "forward"):
            delattr(self._layer, name)
        if self._own_forward is not None:
            self._layer.forward = self._own_forward  # type: ignore[method-assign]


def quantized(weight: Tensor, config: Any) -> nn.Parameter:
    """Return the weight as a torchao tensor of integers and scales."""
    holder = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    quantize_(holder, config)
    return holder.weight


def _forward(layer: Any, input: Tensor) -> Tensor:
    # Rounding to 256 levels takes more bits than half precision has. Only the product is autocast.
    with torch.autocast(input.device.type, enabled=False):
        weight = layer.weight_fake_quantizer(layer.weight)
        if layer.activation_fake_quantizer is not None:
            input = layer.activation_fake_quantizer(input.to(weight.dtype))
    return nn.functional.linear(input, weight, layer.bias)


def _do_nothing(layer: nn.Module, args: Any) -> None:
    return None
