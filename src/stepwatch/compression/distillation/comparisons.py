"""Distances between a student's and a teacher's outputs, and the masks that exclude padding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepwatch.utils.errors import ConfigError

_NO_LABEL = -100


def distance(
    name: str, student: Tensor, teacher: Tensor, kept: Tensor | None, temperature: float, dim: int
) -> Tensor:
    """Return the mean distance, which is 0 for equal outputs. `kept` is false at padding."""
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teacher = student.to(dtype), teacher.to(student.device, dtype)
    share: Tensor | float = 1.0
    if kept is not None:
        # Indexing would wait for the device. Zero the padding instead, so that no sum counts it.
        padding = ~kept.to(student.device).view(*kept.shape, *[1] * (student.dim() - kept.dim()))
        student, teacher = student.masked_fill(padding, 0), teacher.masked_fill(padding, 0)
        share = (~padding).sum().clamp(min=1) / padding.numel()
    if name == "mse":
        return (student - teacher).square().mean() / share
    if name == "normalized_mse":
        return (student - teacher).square().sum() / teacher.square().sum().clamp(min=1e-12)
    if name == "cosine":
        apart = 1 - functional.cosine_similarity(student, teacher, dim).unsqueeze(dim)
        return (apart if kept is None else apart.masked_fill(padding, 0)).mean() / share
    if student.shape[dim] == 1:
        raise ConfigError("kl_divergence is always 0 for a single class. Use comparison='mse'.")
    expected = (teacher / temperature).log_softmax(dim)
    gaps = expected - (student / temperature).log_softmax(dim)
    terms = expected.exp() * gaps.masked_fill(expected.isneginf(), 0)
    # The square keeps the gradients' size from depending on the temperature.
    return terms.sum(dim).mean() / share * temperature**2


def kept_positions(
    output: Tensor, inputs: Mapping[str, Any], *, is_decoder: bool, pad_token_id: int | None
) -> Tensor | None:
    """Return a mask of the output's non-padding positions, or `None` if they are unknown.

    The mask covers the output's first two dimensions.
    """
    if output.dim() < 3:
        return None
    fitting = {
        name: each
        for name, each in inputs.items()
        if isinstance(each, Tensor) and each.shape == output.shape[:2]
    }
    mask = fitting.get("decoder_attention_mask" if is_decoder else "attention_mask")
    if mask is not None:
        return mask != 0
    tokens = {name: each for name, each in fitting.items() if not each.is_floating_point()}
    if pad_token_id is not None and tokens and not is_decoder:
        return tokens.get("input_ids", next(iter(tokens.values()))) != pad_token_id
    if "labels" in tokens:
        return tokens["labels"] != _NO_LABEL
    # A decoder's cross-attention has keys and values for the encoder's positions.
    return fitting["attention_mask"] != 0 if "attention_mask" in fitting else None
