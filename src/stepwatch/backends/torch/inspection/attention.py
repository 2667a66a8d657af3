"""Finds the largest attention logit, which fused attention never shows."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

_MOST_LOGITS = 1 << 22
"""At a time. All of a long sequence's logits would not fit into memory."""
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


class AttentionLogits(TorchFunctionMode):
    """While it is active, it passes each attention's largest logit to `listener`."""

    def __init__(self, listener: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        measure = None if torch.compiler.is_compiling() else _MEASURES.get(func)
        if measure and type(args[0] if args else next(iter(kwargs.values()))) is Tensor:
            # Selective checkpointing and FLOP counting must not see these operations.
            with torch.no_grad(), _disable_current_modes():
                try:
                    largest = measure(*args, **kwargs)
                except (RuntimeError, TypeError):  # A nested or batched tensor, or no memory left.
                    largest = None
            if largest is not None:
                self._listener(largest)
        return result


def _of_softmax(input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Tensor | None:
    """A softmax over a batch of matrices is attention. One over experts or classes is not."""
    is_attention = input.ndim > 3 or (input.ndim == 3 and input.shape[1] == input.shape[2])
    return input.amax().float() if is_attention and dim in (-1, input.ndim - 1) else None


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries, keys = query.shape[-2], key.shape[-2]
    at_once = max(1, _MOST_LOGITS // (math.prod(query.shape[:-2]) * keys))
    places = torch.arange(max(queries, keys), device=query.device)
    largest, transposed = [], key.float().mT
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, queries, at_once):
            rows = slice(start, min(start + at_once, queries))
            logits = (query[..., rows, :].float() @ transposed).mul_(scale)
            if is_causal:
                logits.masked_fill_(places[rows, None] < places[:keys], -math.inf)
            if attn_mask is not None:
                has_rows = attn_mask.ndim > 1 and attn_mask.shape[-2] > 1
                mask = attn_mask[..., rows, :] if has_rows else attn_mask
                is_flags = mask.dtype is torch.bool
                logits = logits.masked_fill(~mask, -math.inf) if is_flags else logits + mask
            largest.append(logits.amax())
    return torch.stack(largest).amax()


def _of_multi_head(*args: Any, **kwargs: Any) -> Tensor:
    """A mode does not see the calls inside this function, so project as it does."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    given, heads = bound.arguments, bound.arguments["num_heads"]
    if given["use_separate_proj_weight"]:
        matrices = given["q_proj_weight"], given["k_proj_weight"]
    else:
        matrices = given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    query, key = (
        functional.linear(each if each.ndim == 3 else each[:, None], matrix, bias)
        .unflatten(-1, (heads, -1))
        .permute(1, 2, 0, 3)
        for each, matrix, bias in zip(
            (given["query"], given["key"]), matrices, biases, strict=False
        )
    )
    mask, padding = _additive(given["attn_mask"]), _additive(given["key_padding_mask"])
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        padding = padding.reshape(len(query), 1, 1, -1)
        mask = padding if mask is None else mask + padding
    return _of_fused(query, key, attn_mask=mask)


def _additive(mask: Tensor | None) -> Tensor | None:
    return (
        torch.where(mask, -math.inf, 0.0) if mask is not None and mask.dtype is torch.bool else mask
    )


_MEASURES: dict[Any, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: _of_fused,
    functional.multi_head_attention_forward: _of_multi_head,
    **dict.fromkeys(_SOFTMAXES, _of_softmax),
}
