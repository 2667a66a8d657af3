"""Pruning masks. Each rank holds the mask of its own shard."""

import base64
import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepwatch.api.run import Run
from stepwatch.compression.pruning.selection import Units, select, units_of
from stepwatch.compression.pruning.structure import Structure
from stepwatch.compression.targets import class_names, layers_of


class Masks:
    """Masks are kept outside the model, so that pruning does not change its `state_dict` keys."""

    def __init__(self, run: Run, weights: Mapping[str, Tensor]) -> None:
        self._layers = layers_of(run)
        self._ranks = run.ranks
        self._weights = dict(weights)
        self._pruned: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        self._gathered: dict[str, list[str]] = {}
        # The Conv1D of transformers has its inputs first.
        modules = self._layers.modules().values()
        flipped = {id(each.weight) for each in modules if "Conv1D" in class_names(each)}
        self._transposed = {name for name, each in weights.items() if id(each) in flipped}

    def check_fits(self, structure: Structure) -> None:
        for name, weight in self._weights.items():
            shape = tuple(weight.shape)
            structure.check_fits(name, shape[::-1] if name in self._transposed else shape)

    @torch.no_grad()
    def prune_smallest(self, sparsity: float, structure: Structure, *, globally: bool) -> None:
        """Every rank sorts the same gathered weights, so all ranks compute the same masks."""
        self._layers.settle()
        names = list(self._weights)
        for group in [names] if globally else [[name] for name in names]:
            layers = [functools.partial(self._units, name, structure) for name in group]
            for name, pruned in zip(group, select(layers, sparsity), strict=True):
                self._set(name, pruned.T if name in self._transposed else pruned)
        self.zero_weights()

    @torch.no_grad()
    def mask_zeros(self, below: float) -> None:
        for name, weight in self._weights.items():
            self._set(name, self._layers.whole(weight).abs().double() <= below)
        self.zero_weights()

    def clear(self) -> None:
        self._pruned, self._counts, self._gathered = {}, {}, {}

    @property
    def pruned_count(self) -> int:
        return sum(self._counts.values())

    def zero_weights(self) -> None:
        self._gathered = {}
        for name, pruned in self._pruned.items():
            self._layers.local(self._weights[name]).masked_fill_(pruned, 0)

    def zero_gradients(self) -> None:
        for name, pruned in self._pruned.items():
            gradient = self._weights[name].grad
            if gradient is not None and not gradient.is_sparse:
                # Multiply instead of filling, so that an overflow the scaler saw stays visible.
                self._layers.local(gradient).mul_(~pruned)

    def norm_share_of_pruned(self) -> float:
        """Return the share of the norm at masked positions, which is normally 0. A collective."""
        self._layers.settle()
        squares = [0.0, 0.0]
        for name, pruned in self._pruned.items():
            own, copies = (
                self._layers.local(self._weights[name]).float(),
                self._layers.copies(self._weights[name]),
            )
            squares[0] += float(own[pruned].square().sum()) / copies
            squares[1] += float(own.square().sum()) / copies
        masked, total = self._ranks.sum(squares)
        return math.sqrt(masked / total) if masked > 0 else 0.0

    # A mask is stored as its difference from the weights' own zeros, which is nearly always empty.

    def gather_state(self) -> None:
        """Gather all ranks' differences, because some checkpoints hold only rank 0's state."""
        own = {
            name: difference
            for name in self._pruned
            if self._layers.is_sharded(self._weights[name])
            and (difference := self._difference(name))
        }
        by_rank = self._ranks.gather(own or None).values()
        self._gathered = {
            name: sorted({each[name] for each in by_rank if name in each})
            for name in {name for each in by_rank for name in each}
        }

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, count in self._counts.items():
            differences = self._gathered.get(name) or [self._difference(name) or ""]
            state[name] = {"pruned": count, "differences": [each for each in differences if each]}
        return state

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> list[str]:
        """Rebuild the masks, on all ranks. Return the weights that do not match the saved state."""
        self.clear()
        mismatched = []
        for name in (name for name in self._weights if name in state):
            weight, differences = self._weights[name], state[name]["differences"]
            if self._layers.is_sharded(weight):  # A snapshot has only this rank's differences.
                by_rank = self._ranks.gather(differences or None).values()
                differences = {each for own in by_rank for each in own}
            pruned = self._layers.whole(weight) == 0
            if differences:
                parts = (_unpack(each, pruned) for each in differences)
                pruned ^= functools.reduce(torch.logical_or, parts)
            self._set(name, pruned)
            if self._counts[name] != state[name]["pruned"]:
                mismatched.append(name)
        return mismatched

    def _set(self, name: str, pruned: Tensor) -> None:
        self._counts[name] = int(pruned.count_nonzero())
        self._pruned[name] = self._layers.part_of(pruned.contiguous(), self._weights[name])

    def _units(self, name: str, structure: Structure) -> Units:
        """Pruned weights are marked as -inf, so that one gather fetches both weights and mask."""
        marked = self._weights[name].detach().abs()
        if name in self._pruned:
            self._layers.local(marked).masked_fill_(self._pruned[name], -torch.inf)
        whole = self._layers.whole(marked)
        whole = whole.T if name in self._transposed else whole
        return units_of(whole.clamp(min=0), whole < 0, structure)

    def _difference(self, name: str) -> str | None:
        weight = self._weights[name]
        differs = (self._layers.local(weight) == 0) ^ self._pruned[name]
        if not differs.any():
            return None
        if self._layers.is_sharded(weight):
            places = torch.arange(weight.numel(), device=differs.device).view(weight.shape)
            own = self._layers.part_of(places, weight)[differs]
            differs = torch.zeros_like(places, dtype=torch.bool).flatten().index_fill(0, own, True)
        bits = np.packbits(differs.flatten().cpu().numpy())
        return base64.b64encode(zlib.compress(bits.tobytes())).decode()


def _unpack(text: str, like: Tensor) -> Tensor:
    data = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    bits = np.unpackbits(data, count=like.numel())
    return torch.from_numpy(bits).bool().view(like.shape).to(like.device)
