"""Reads a factorised layer's shapes. Its `weight` may multiply the factors out, so is not read."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# The two factors' names, which may share a suffix, as `U_qkv` and `Vh_qkv` do.
_PAIRS = (("U", "Vh"), ("U", "V"), ("A", "B"), ("up.weight", "down.weight"), ("C", "R"))
_BETWEEN = re.compile(r"[SU](_.*)?")


class Factorised(NamedTuple):
    ranks: dict[str, int]
    """Of each product in the layer, by its suffix."""
    dense: int | None
    """The weights of the matrices that it stands for."""
    stored: int
    """Those that it holds instead: factors, singular values and adapters."""


def tensors_of(layer: Any, others: set[int], prefix: str = "") -> dict[str, Any]:
    """Parameters, and the buffers that can be factors. `others` are layers counted apart."""
    found = {prefix + name: each for name, each in layer._parameters.items() if each is not None}
    for name, each in layer._buffers.items():
        is_kept = each is not None and name not in layer._non_persistent_buffers_set
        if is_kept and "mask" not in name and _is_weight(name, each):
            found[prefix + name] = each
    for name, child in layer.named_children():
        if id(child) not in others:
            found |= tensors_of(child, others, f"{prefix}{name}.")
    return found


def _is_weight(name: str, buffer: Any) -> bool:
    is_vector = buffer.dim() == 1 and ("bias" in name or _BETWEEN.fullmatch(name))
    return bool(buffer.is_floating_point() and (buffer.dim() == 2 or is_vector))


def describe(layer: Any, tensors: Mapping[str, Any]) -> Factorised:
    matrices = {name: each.shape for name, each in tensors.items() if each.dim() == 2}
    ranks, members, dense = {}, set(), 0
    for suffix, (left, right) in _pairs(matrices).items():
        rank = min(set(matrices[left]) & set(matrices[right]), default=0)
        if matrices[left][1] == matrices[right][0]:
            rank = matrices[left][1] if left.startswith(("U", "up")) else rank
        if rank:
            ranks[suffix] = rank
            members |= {left, right}
            dense += tensors[left].numel() // rank * (tensors[right].numel() // rank)
    sizes = [getattr(layer, name, None) for name in ("in_features", "out_features")]
    if isinstance(sizes[0], int) and isinstance(sizes[1], int):
        dense, members = sizes[0] * sizes[1], set(matrices)
    if not ranks and isinstance(getattr(layer, "rank", None), int):
        ranks[""] = layer.rank
    members |= {name for name in tensors if _BETWEEN.fullmatch(name) or "lora" in name.lower()}
    return Factorised(ranks, dense or None, sum(tensors[name].numel() for name in members))


def _pairs(matrices: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    pairs: dict[str, tuple[str, str]] = {}
    for left, right in _PAIRS:
        for name in matrices:
            suffix = name.removeprefix(left)
            if name.startswith(left) and suffix[:1] in ("", "_") and right + suffix in matrices:
                pairs.setdefault(suffix.removeprefix("_"), (name, right + suffix))
    plain = [name for name in matrices if "lora" not in name.lower()]
    return {"": (plain[0], plain[1])} if not pairs and len(plain) == 2 else pairs
