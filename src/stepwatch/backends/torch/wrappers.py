"""Recognises torch's model wrappers without importing the heavy modules that define them."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepwatch.utils.imports import is_instance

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


def is_deepspeed(module: object) -> bool:
    return is_instance(module, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_wrapped_child(parent: nn.Module, name: str) -> bool:
    """Whether `name` is the child that a wrapper wraps. A user's own `module` attribute is not."""
    if name == "module":
        return is_ddp(parent) or isinstance(parent, nn.DataParallel) or is_deepspeed(parent)
    return name in _WRAPPED_CHILDREN


def layers(model: nn.Module) -> Iterator[Any]:
    """Yield `model` and each module that it wraps, outermost first."""
    yield model
    for name, child in model.named_children():
        if is_wrapped_child(model, name):
            yield from layers(child)
            return


def unwrap(model: nn.Module) -> nn.Module:
    inner: nn.Module = list(layers(model))[-1]
    return inner


def named_parameters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    """Like `module.named_parameters()`, but without wrappers' prefixes. Tied weights repeat."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter
    for name, child in module.named_children():
        child_prefix = prefix if is_wrapped_child(module, name) else f"{prefix}{name}."
        yield from named_parameters(child, child_prefix)


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `module.named_modules()`, but without the wrappers. Shared modules repeat."""
    module = unwrap(module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{name}.{key}" if name else key)


def bare_key(model: nn.Module, key: str) -> str:
    """Return a key of `model.state_dict()` without the wrappers' prefixes."""
    module, parts = model, []
    for part in key.split("."):
        if part not in module._modules:  # Some wrappers already leave their child's name out.
            module = unwrap(module)
        if not is_wrapped_child(module, part):
            parts.append(part)
        child = module._modules.get(part)
        module = module if child is None else child
    return ".".join(parts)


def data_parallel_size(model: nn.Module, world_size: int) -> int:
    """The number of ranks that see different data."""
    module: Any
    for module in model.modules():
        if is_ddp(module):
            return dist.get_world_size(module.process_group)
        if is_fsdp1(module):
            replicas = getattr(module, "_inter_node_pg", None)
            return int(module.world_size * (1 if replicas is None else replicas.size()))
        for group in _fsdp2_groups(module):
            return int(group.mesh_info.mesh.size())
    parameters: list[Any] = list(filter(is_dtensor, model.parameters()))
    return int(world_size // max((each.device_mesh.size() for each in parameters), default=1))


def fsdp1_shard_counts(model: nn.Module) -> dict[Tensor, int]:
    """Return the number of shards of each parameter that FSDP1 shards."""
    counts = {}
    for module in model.modules():
        handle: Any = module._handle if is_fsdp1(module) else None
        if handle is not None and handle.uses_sharded_strategy:
            for parameter in handle.flat_param._params or [handle.flat_param]:
                counts[parameter] = handle.world_size
    return counts


def fsdp2_compute_dtypes(model: nn.Module) -> set[Any]:
    """Return the dtypes that FSDP2's mixed-precision policies cast the gathered weights to."""
    modules: list[Any] = list(filter(is_fsdp2, model.modules()))
    return {each._get_fsdp_state()._mp_policy.param_dtype for each in modules}


def reduction_switches(model: nn.Module) -> list[tuple[Any, str, bool]]:
    """Return the attributes that say whether the next backward pass reduces the gradients."""
    owners: list[tuple[Any, str]] = []
    if dist.is_available() and dist.is_initialized():
        for module in model.modules():
            if is_ddp(module):
                owners.append((module, "require_backward_grad_sync"))
            for group in _fsdp2_groups(module):
                owners += [(group, "reduce_grads"), (group, "all_reduce_grads")]
    return [(owner, name, getattr(owner, name)) for owner, name in owners]


def _fsdp2_groups(module: Any) -> list[Any]:
    if not is_fsdp2(module):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def is_compiled(module: nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules
        or is_compiled_in_place(module)
        or _is_compiled_function(module.forward)  # As Composer does it.
    )


def _is_compiled_function(function: Any) -> bool:
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not is_disabled


def is_compiled_in_place(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def compiled_graphs() -> int:
    """Return how many graphs this process has compiled. One from before the run may run in it."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
