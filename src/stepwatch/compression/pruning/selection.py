"""Selects exactly the weights of smallest magnitude, in one layer or across many."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwatch.compression.pruning.structure import Structure

_DIGIT = 1 << 16
_PROTECTED = 2**31 - 1


class Units(NamedTuple):
    """The units that are pruned together: single weights, blocks, channels or filters."""

    keys: Tensor
    """Integers that sort like the magnitudes. Units that are already pruned have the lowest, 0."""
    size: int
    """The number of weights in each unit."""
    spread: Callable[[Tensor], Tensor]
    """Expands one value per unit to one value per weight."""


def units_of(weight: Tensor, pruned: Tensor, structure: Structure) -> Units:
    """`weight` has its outputs first and its inputs second."""
    scores, shape = weight.abs().float().nan_to_num(math.inf), weight.shape
    if structure.kind in ("unstructured", "n:m"):
        keys = _keys(scores, pruned)
        if structure.kind == "n:m":
            keys = _protect_largest(keys, *structure.sizes)
        return Units(keys, 1, lambda each: each)
    outputs, inputs, kernel = shape[0], shape[1], math.prod(shape[2:])
    rows, columns, depth = {
        "channel": (1, inputs, kernel),
        "filter": (outputs, 1, kernel),
        "block": (*structure.sizes, 1),
    }[structure.kind]
    tiles = (outputs // rows, rows, inputs // columns, columns, kernel // depth, depth)
    means = scores.reshape(tiles).mean((1, 3, 5), keepdim=True)
    was_pruned = pruned.reshape(tiles).all((1, 3, 5), keepdim=True)
    return Units(
        _keys(means, was_pruned),
        rows * columns * depth,
        lambda each: each.expand(tiles).reshape(shape),
    )


def select(layers: Sequence[Callable[[], Units]], sparsity: float) -> Iterator[Tensor]:
    """Yield each layer's mask, pruning as many weights as possible without exceeding `sparsity`.

    The threshold is found by a radix select on histograms, so one layer is in memory at a time.
    """
    if len(layers) == 1:
        only = layers[0]()
        layers = [lambda: only]
    counts = _histogram(layers, lambda keys: keys >> 16)
    budget = math.floor(sparsity * int(counts.sum()) + 1e-6)
    high, budget = _spend(counts, budget)
    counts = _histogram(layers, lambda keys: keys[keys >> 16 == high] & (_DIGIT - 1))
    low, budget = _spend(counts, budget)
    threshold = min(high * _DIGIT + low, _PROTECTED - 1)
    for layer in layers:
        keys, size, spread = layer()
        ties = (keys == threshold).flatten().nonzero()[:, 0]
        if len(ties) > budget // size:  # Shuffle, or a layer of zeros would lose whole rows.
            order = torch.randperm(
                len(ties), generator=torch.Generator().manual_seed(0), device="cpu"
            )
            ties = ties[order[: budget // size]]
        budget -= len(ties) * size
        chosen = (keys < threshold).flatten()
        chosen[ties] = True
        yield spread(chosen.view(keys.shape))


def _keys(scores: Tensor, pruned: Tensor) -> Tensor:
    # The bit patterns of non-negative floats sort in the same order as the floats.
    keys = scores.contiguous().view(torch.int32) + 1
    return keys.masked_fill(pruned, 0)


def _protect_largest(keys: Tensor, kept: int, among: int) -> Tensor:
    inputs_last = keys.movedim(1, -1)
    groups = inputs_last.reshape(-1, among)
    largest = groups.argsort(dim=1, stable=True)[:, -kept:]
    return groups.scatter(1, largest, _PROTECTED).view(inputs_last.shape).movedim(-1, 1)


def _histogram(layers: Sequence[Callable[[], Units]], digit: Callable[[Tensor], Tensor]) -> Tensor:
    counts = torch.zeros(_DIGIT, dtype=torch.int64, device="cpu")
    for layer in layers:
        keys, size, _ = layer()
        counts += torch.bincount(digit(keys.flatten()), minlength=_DIGIT).cpu() * size
    return counts


def _spend(counts: Tensor, budget: int) -> tuple[int, int]:
    """Return the first digit whose count exceeds the remaining budget, and that remainder."""
    digit = min(int((counts.cumsum(0) <= budget).sum()), _DIGIT - 1)
    return digit, budget - int(counts[:digit].sum())
