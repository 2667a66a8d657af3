"""`LowRankMonitor`, and the functions that find a factorised layer's factors.

Only the factors' shapes are read. Reading a layer's `weight` could multiply the factors out.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.compression.targets import Targets, class_names, layers_of, matches

_KNOWN_CLASSES = ("SVDLinearLayer", "CompressedAttentionLayer", "FactorisedLinear")
# The two factors' names, which may share a suffix, as `U_qkv` and `Vh_qkv` do.
_FACTOR_NAMES = (("U", "Vh"), ("U", "V"), ("A", "B"), ("up.weight", "down.weight"), ("C", "R"))
_MIDDLE = re.compile(r"[SU](_.*)?")  # The middle factor of an SVD or a CUR decomposition.


class LowRankMonitor(Callback):
    """Logs the number of factorised layers, their share of the model and the parameters they save.

    The keys are `svd_layers`, `compression_ratio`, `layer_rank/<layer>`, `low_rank/saving`,
    `low_rank/stored_parameters` and `low_rank/dense_parameters`.
    """

    needs = ("layers",)

    every: When = 100
    """When to measure: a number of steps, a time string or a schedule. The first step of each
    launch is always measured."""
    classes: Targets = ()
    """More classes of factorised layers, as classes or class names. Classes whose name, or a base's
    name, starts with `SVDLinearLayer`, `CompressedAttentionLayer` or `FactorisedLinear` are always
    recognised."""

    def on_start(self, run: Run) -> None:
        self._has_measured = False

    def on_step_end(self, run: Run) -> None:
        if run.due(self.every) or not self._has_measured:
            self._has_measured = True
            self._measure(run)

    def _measure(self, run: Run) -> None:
        found: dict[int, tuple[str, Any]] = {}
        for name, module in layers_of(run).modules().items():
            if self._is_factorised(module):
                found.setdefault(id(module), (name, module))
        if not found:
            run.warn("LowRankMonitor finds no factorised layer; add your layer's class to classes=")
            return
        metrics: dict[str, float] = {"svd_layers": len(found)}
        inside: dict[int, int] = {}
        dense = stored = 0
        for name, module in found.values():
            tensors = _tensors_of(module, set(found))
            is_new = any(id(each) not in inside for each in tensors.values())
            inside |= {id(each): each.numel() for each in tensors.values()}
            layer = _describe_layer(module, tensors)
            for suffix, rank in layer.ranks.items():
                metrics[f"layer_rank/{'.'.join(filter(None, (name, suffix))) or 'model'}"] = rank
            if layer.dense and layer.stored and is_new:
                dense, stored = dense + layer.dense, stored + layer.stored
            elif is_new and not any(id(each) in found for each in list(module.modules())[1:]):
                run.warn(f"low_rank/saving does not count {name}: its factors are not recognised")
        everything = {id(each): each.numel() for each in run.model.parameters()} | inside
        metrics["compression_ratio"] = sum(inside.values()) / sum(everything.values())
        if dense:
            metrics["low_rank/dense_parameters"] = dense
            metrics["low_rank/stored_parameters"] = stored
            metrics["low_rank/saving"] = 1 - stored / dense
        run.log(metrics, reduce="none")

    def _is_factorised(self, module: Any) -> bool:
        """Match name prefixes, because variants such as `FactorisedLinear_CUR` may not inherit."""
        return any(name.startswith(_KNOWN_CLASSES) for name in class_names(module)) or any(
            matches(each, type(module).__name__, module) for each in self.classes
        )


class Factorised(NamedTuple):
    ranks: dict[str, int]
    """The rank of each product of factors in the layer, by the suffix of the factors' names."""
    dense: int | None
    """The number of weights in the equivalent dense matrices."""
    stored: int
    """The number of weights actually stored: factors, singular values and adapters."""


def _tensors_of(layer: Any, others: set[int], prefix: str = "") -> dict[str, Any]:
    """Return a layer's parameters and factor-like buffers, except in submodules in `others`."""
    found = {prefix + name: each for name, each in layer._parameters.items() if each is not None}
    for name, each in layer._buffers.items():
        is_kept = each is not None and name not in layer._non_persistent_buffers_set
        if is_kept and "mask" not in name and _is_weight(name, each):
            found[prefix + name] = each
    for name, child in layer.named_children():
        if id(child) not in others:
            found |= _tensors_of(child, others, f"{prefix}{name}.")
    return found


def _is_weight(name: str, buffer: Any) -> bool:
    is_vector = buffer.dim() == 1 and ("bias" in name or _MIDDLE.fullmatch(name))
    return bool(buffer.is_floating_point() and (buffer.dim() == 2 or is_vector))


def _describe_layer(layer: Any, tensors: Mapping[str, Any]) -> Factorised:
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
    members |= {name for name in tensors if _MIDDLE.fullmatch(name) or "lora" in name.lower()}
    return Factorised(ranks, dense or None, sum(tensors[name].numel() for name in members))


def _pairs(matrices: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    pairs: dict[str, tuple[str, str]] = {}
    for left, right in _FACTOR_NAMES:
        for name in matrices:
            suffix = name.removeprefix(left)
            if name.startswith(left) and suffix[:1] in ("", "_") and right + suffix in matrices:
                pairs.setdefault(suffix.removeprefix("_"), (name, right + suffix))
    plain = [name for name in matrices if "lora" not in name.lower()]
    return {"": (plain[0], plain[1])} if not pairs and len(plain) == 2 else pairs
