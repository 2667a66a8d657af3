"""Checksums of tensors and of batches."""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from stepwatch.backends.torch.weights import local
from stepwatch.engine.counting import arrays_in

_ROW_WORDS, _CHUNK_ROWS = 256, 1 << 16
_SAMPLED_VALUES, _SAMPLED_ARRAYS = 256, 8


def kind_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def digest(tensor: Tensor) -> str:
    """Return the dtype, shape and a hash of every byte of this rank's part of a tensor."""
    piece, hashed = local(tensor).detach(), xxhash.xxh3_128()
    for part in _dense_parts(piece):
        hashed.update(_as_bytes(part.cpu()).numpy().data)
    return f"{kind_of(piece)} {hashed.hexdigest()}"


def replica_checksum(tensor: Tensor) -> str:
    """Return a checksum for comparing the ranks' copies. A GPU tensor stays on its device."""
    return digest(tensor if tensor.is_cpu or not is_plain(tensor) else row_sums(tensor))


def row_sums(tensor: Tensor) -> Tensor:
    """Return the exact sum of each 1 KiB of a tensor's bytes as integers, then the other bytes."""
    data = _as_bytes(tensor.detach())
    whole = len(data) - len(data) % (4 * _ROW_WORDS)
    aligned = data[:whole].clone() if data.storage_offset() % 4 else data[:whole]
    rows = aligned.view(torch.int32).view(-1, _ROW_WORDS)
    sums = [chunk.sum(1, dtype=torch.int64) for chunk in rows.split(_CHUNK_ROWS)]
    return torch.cat([*sums, data[whole:].long()])


def is_plain(tensor: Tensor) -> bool:
    """Whether this rank's part is dense memory that can be stored and copied back."""
    piece = local(tensor)
    is_wrapper = hasattr(piece, "__tensor_flatten__")
    return piece.layout is torch.strided and not (is_wrapper or piece.is_quantized)


def has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def memory_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for two tensors only if they show the same memory alike."""
    if not is_plain(tensor):
        return id(tensor)
    piece = local(tensor)
    return piece.device, piece.data_ptr(), piece.shape, piece.stride(), piece.dtype


def sampled(tensor: Tensor, count: int = _SAMPLED_VALUES) -> Tensor:
    flat = tensor.detach().reshape(-1)
    # An odd stride, so that it does not pick the same column of every row.
    return flat if len(flat) <= count else flat[:: (len(flat) // count + 1) | 1]


def batch_checksum(batch: Any) -> Tensor | None:
    """Return a weighted sum of a sample of the batch's values, on the batch's device."""
    found = [each for _, each in arrays_in(batch)][:_SAMPLED_ARRAYS]
    tensors = [torch.tensor(_numbers(e)) if isinstance(e, np.ndarray) else e for e in found]
    usable = [t for t in tensors if type(t) is Tensor and t.layout is torch.strided]
    usable = [t for t in usable if not (t.is_nested or t.is_complex() or t.is_quantized)]
    if not usable:
        return None
    device = usable[0].device
    wide = torch.float32 if usable[0].is_mps else torch.float64
    values = torch.cat([sampled(t).to(wide) for t in usable if t.device == device])
    return values.nan_to_num_(0.5, 1e9, -1e9) @ _weights(device, wide)[: len(values)]


def _numbers(array: np.ndarray) -> list[float]:
    picked = array.flat[:: array.size // _SAMPLED_VALUES + 1]
    return [float(each) for each in picked] if array.dtype.kind in "biuf" else []


@cache
def _weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Unequal weights make the checksum depend on the order of the samples."""
    with torch.inference_mode(False):
        places = torch.arange(_SAMPLED_VALUES * _SAMPLED_ARRAYS, dtype=dtype, device=device)
        return places.square().sin() + 2


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # One element counts as contiguous whatever its stride, but `view` checks the stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _dense_parts(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # Such as a quantized tensor of torchao.
        for name in tensor.__tensor_flatten__()[0]:
            yield from _dense_parts(getattr(tensor, name))
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif tensor.is_quantized:
        yield tensor.int_repr()
    else:
        yield tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
