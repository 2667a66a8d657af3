"""What a checkpoint needs to know about a model's weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stepwatch.backends.torch import wrappers


def reshard(model: nn.Module) -> None:
    """Free the unsharded parameters that an FSDP2 module may still hold after a forward pass."""
    module: Any
    for module in filter(wrappers.is_fsdp2, model.modules()):
        module.reshard()


def local(tensor: Any) -> Tensor:
    if type(tensor) is Tensor:
        return tensor
    if (partition := getattr(tensor, "ds_tensor", None)) is not None:
        # ZeRO 3 pads the last partitions, with memory that it need not have written.
        start = torch.distributed.get_rank(tensor.ds_process_group) * len(partition)
        tensor = partition[: max(0, tensor.ds_numel - start)]
    piece: Tensor = tensor.to_local() if wrappers.is_dtensor(tensor) else tensor
    return piece


def shapes(model: nn.Module) -> dict[str, list[int] | None]:
    return {
        name: None if nn.parameter.is_lazy(each) else list(getattr(each, "ds_shape", each.shape))
        for name, each in wrappers.named_parameters(model)
    }


def about(model: nn.Module) -> dict[str, Any]:
    """Return the parameters' shapes and the tied weights, for a checkpoint's manifest."""
    first_names: dict[Tensor, str] = {}
    names = {
        name: first_names.setdefault(each, name) for name, each in wrappers.named_parameters(model)
    }
    return {
        "shapes": shapes(model),
        "tied": {name: first for name, first in names.items() if name != first},
    }


def is_finite(tensor: Tensor) -> Tensor:
    """Check only the minimum and maximum, which avoids a temporary of the tensor's size."""
    if not (tensor.is_floating_point() and tensor.dtype.itemsize > 1 and tensor.numel()):
        return torch.isfinite(tensor).all() if tensor.is_complex() else torch.tensor(True)
    return torch.stack(torch.aminmax(tensor)).isfinite().all()


@torch.no_grad()
def are_finite(model: nn.Module) -> bool:
    checks = [is_finite(each) for each in _pieces(model)]
    return all(map(bool, checks))


@torch.no_grad()
def mark(model: nn.Module) -> list[str]:
    """Return a cheap fingerprint of the weights, from a small sample of them."""
    reshard(model)
    plain = [e for e in _pieces(model) if type(e) in (Tensor, nn.Parameter) and not e.is_meta]
    floats = [each for each in plain if each.is_floating_point()]
    sample = [each for each in floats if each.requires_grad] or floats
    picked = sample[:: max(1, len(sample) // 16)]
    return [*shapes(model), *(str(e.flatten()[:: e.numel() // 4 + 1].tolist()) for e in picked)]


def _pieces(model: nn.Module) -> Iterator[Tensor]:
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.layout is torch.strided:
            yield local(parameter)
