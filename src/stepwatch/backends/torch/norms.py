"""The L2 norm of each of many tensors, of any layout and dtype."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGE = 1 << 16
_FULL_PRECISION = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether all tensors are plain and dense, with one device and one full-precision dtype.

    `alike_norms` then does the same arithmetic as `clip_grad_norm_`, so clipping can use its
    result.
    """
    kinds = {(type(tensor), tensor.layout, tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) != 1:
        return False
    ((cls, layout, dtype, _),) = kinds
    return cls is Tensor and layout is torch.strided and dtype in _FULL_PRECISION


def alike_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2.0))


def mixed_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's norm in at least float32, as half precision would overflow or round."""
    dense = [elements(tensor) for tensor in tensors]
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(dense):
        groups[tensor.device, tensor.dtype].append(index)

    norms: dict[int, Tensor] = {}
    for (device, dtype), indices in groups.items():
        members = [dense[index] for index in indices]
        wide = torch.complex64 if dtype.is_complex else torch.float32
        if dtype in _FULL_PRECISION:
            wide = dtype
        elif dtype.itemsize == 1:  # float8, for which torch has no norm
            members = [member.to(wide) for member in members]
        if all(type(member) is Tensor for member in members):
            found = torch._foreach_norm(members, 2.0, dtype=wide)
        else:
            found = tuple(torch.linalg.vector_norm(member, dtype=wide) for member in members)
        if device != dense[0].device:
            found = torch.stack(found).to(dense[0].device).unbind()
        norms.update(zip(indices, found, strict=True))
    return torch.stack([norms[index] for index in range(len(dense))])


def elements(tensor: Tensor) -> Tensor:
    """Return a dense tensor with the same non-zero elements."""
    if tensor.is_sparse:
        # An index can occur several times, and its values must be added before they are squared.
        return tensor.coalesce().values()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor if tensor.layout is torch.strided and not tensor.is_nested else tensor.values()


def accurate_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Like `mixed_norms`, but more accurate, for norms that need not match torch's clipping.

    On a CPU, torch sums in float32 and is about 1% off at tens of millions of elements.
    """
    if not any(each.is_cpu and each.numel() > _LARGE for each in tensors):
        return mixed_norms(tensors)
    parts = [mixed_norms(elements(each).reshape(-1).split(_LARGE)).double() for each in tensors]
    return torch.stack([torch.linalg.vector_norm(each).to(parts[0].device) for each in parts])
