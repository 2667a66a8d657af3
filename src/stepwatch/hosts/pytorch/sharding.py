"""How a model is spread over the ranks. The one place that reads FSDP's private parts."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from stepwatch.hosts.pytorch import wrappers


def data_parallel_size(model: nn.Module, world_size: int) -> int:
    """The number of ranks that see different data."""
    module: Any
    for module in model.modules():
        if wrappers.is_ddp(module):
            return dist.get_world_size(module.process_group)
        if wrappers.is_fsdp1(module):
            replicas = getattr(module, "_inter_node_pg", None)
            return int(module.world_size * (1 if replicas is None else replicas.size()))
        for mesh in _fsdp2_meshes(module):
            return int(mesh.size())
    parameters: list[Any] = list(filter(wrappers.is_dtensor, model.parameters()))
    return int(world_size // max((each.device_mesh.size() for each in parameters), default=1))


def fsdp1_shard_counts(model: nn.Module) -> dict[Tensor, int]:
    """Over how many ranks FSDP1 cuts each parameter that it shards."""
    counts = {}
    for module in model.modules():
        handle: Any = module._handle if wrappers.is_fsdp1(module) else None
        if handle is not None and handle.uses_sharded_strategy:
            for parameter in handle.flat_param._params or [handle.flat_param]:
                counts[parameter] = handle.world_size
    return counts


def fsdp2_compute_dtypes(model: nn.Module) -> set[Any]:
    """What mixed-precision policies cast the gathered weights to."""
    modules: list[Any] = list(filter(wrappers.is_fsdp2, model.modules()))
    return {each._get_fsdp_state()._mp_policy.param_dtype for each in modules}


def _fsdp2_meshes(module: Any) -> Iterator[Any]:
    if wrappers.is_fsdp2(module):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if groups is None else groups:
            if group is not None:
                yield group.mesh_info.mesh
