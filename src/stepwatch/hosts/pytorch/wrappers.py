"""Recognises torch's model wrappers without importing the heavy modules that define them."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from stepwatch.core.imports import is_instance

_WRAPPED_CHILDREN = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
)


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_fsdp1(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_fsdp2(module: object) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_ddp(module: object) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)


def is_wrapped_child(parent: nn.Module, name: str) -> bool:
    """Whether `name` is a wrapper's name for what it wraps. A user's own `module` is not."""
    if name == "module":
        return is_ddp(parent) or isinstance(parent, nn.DataParallel)
    return name in _WRAPPED_CHILDREN


def layers(model: nn.Module) -> Iterator[Any]:
    """`model` and each module that it wraps, outermost first."""
    yield model
    for name, child in model.named_children():
        if is_wrapped_child(model, name):
            yield from layers(child)
            return


def unwrap(model: nn.Module) -> nn.Module:
    inner: nn.Module = list(layers(model))[-1]
    return inner


def named_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """In the order of `module.parameters()`, without wrappers' prefixes. Tied weights repeat."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in module.named_children():
        child_prefix = prefix if is_wrapped_child(module, name) else f"{prefix}{name}."
        yield from named_parameters(child, child_prefix)


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Parents first, without the wrappers themselves. A shared module repeats."""
    module = unwrap(module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{name}.{key}" if name else key)


def bare_key(model: nn.Module, key: str) -> str:
    """A key of `model.state_dict()` as the model without its wrappers has it."""
    module, parts = model, []
    for part in key.split("."):
        if part not in module._modules:  # Some wrappers already leave their child's name out.
            module = unwrap(module)
        if not is_wrapped_child(module, part):
            parts.append(part)
        child = module._modules.get(part)
        module = module if child is None else child
    return ".".join(parts)
