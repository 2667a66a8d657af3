"""Finds which positions of an output are padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_NO_LABEL = -100


def kept_positions(
    output: Tensor, inputs: Mapping[str, Any], *, is_decoder: bool, pad_token_id: int | None
) -> Tensor | None:
    """A mask over the output's first two dimensions, or `None` if the inputs tell of none."""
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
