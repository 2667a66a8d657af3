"""Detects quantization by class and attribute names, without importing the library behind it."""

import functools
from collections.abc import Iterable
from typing import Any

# The base classes of torchao's and of torch.ao's quantizers, with the flag that switches each on.
_SWITCHES = {"FakeQuantizerBase": "enabled", "FakeQuantizeBase": "fake_quant_enabled"}
_WEIGHT_QUANTIZERS = ("weight_fake_quantizer", "weight_fake_quant")


@functools.cache
def _switch_of(cls: type) -> str | None:
    return next(
        (_SWITCHES[each.__name__] for each in cls.__mro__ if each.__name__ in _SWITCHES), None
    )


def _is_on(module: Any) -> bool:
    cls: type = type(module)
    if switch := _switch_of(cls):
        return bool(getattr(module, switch, True))
    return _has_scheme(module)


def _has_scheme(module: Any) -> bool:
    """Return whether compressed-tensors has marked the layer as quantized."""
    own = vars(module)
    return own.get("quantization_scheme") is not None and own.get("quantization_enabled", True)


def any_fake_quantizes(modules: Iterable[Any]) -> bool:
    return any(map(_is_on, modules))


def fake_quantizes_weight(module: Any) -> bool:
    quantizers = (module._modules.get(name) for name in _WEIGHT_QUANTIZERS)
    return _has_scheme(module) or any(each is not None and _is_on(each) for each in quantizers)


def is_really_quantized(tensor: Any) -> bool:
    is_integer = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
    return is_integer or is_torchao_tensor(tensor)


def is_torchao_tensor(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao.quantization")
