"""`LowRankMonitor`."""

from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.compression import factors
from stepwatch.compression.targets import Targets, class_names, layers_of, matches

_KNOWN = ("SVDLinearLayer", "CompressedAttentionLayer", "FactorisedLinear")


class LowRankMonitor(Callback):
    """Counts the factorised layers, their share of the model, and what they save."""

    needs = ("layers",)

    every: When = 100
    """It also measures at the first step."""
    classes: Targets = ()
    """Further classes of factorised layers, or their names."""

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
            run.warn("LowRankMonitor finds no factorised layer; name their class in classes=")
            return
        metrics: dict[str, float] = {"svd_layers": len(found)}
        inside: dict[int, int] = {}
        dense = stored = 0
        for name, module in found.values():
            tensors = factors.tensors_of(module, set(found))
            is_new = any(id(each) not in inside for each in tensors.values())
            inside |= {id(each): each.numel() for each in tensors.values()}
            layer = factors.describe(module, tensors)
            for suffix, rank in layer.ranks.items():
                metrics[f"layer_rank/{'.'.join(filter(None, (name, suffix))) or 'model'}"] = rank
            if layer.dense and layer.stored and is_new:
                dense, stored = dense + layer.dense, stored + layer.stored
            elif is_new and not any(id(each) in found for each in list(module.modules())[1:]):
                run.warn(f"low_rank/saving leaves out {name}, whose factors are not recognised")
        everything = {id(each): each.numel() for each in run.model.parameters()} | inside
        metrics["compression_ratio"] = sum(inside.values()) / sum(everything.values())
        if dense:
            metrics["low_rank/dense_parameters"] = dense
            metrics["low_rank/stored_parameters"] = stored
            metrics["low_rank/saving"] = 1 - stored / dense
        run.log(metrics, reduce="none")

    def _is_factorised(self, module: Any) -> bool:
        """By the start of a name, since variants such as `FactorisedLinear_CUR` may not inherit."""
        return any(name.startswith(_KNOWN) for name in class_names(module)) or any(
            matches(each, type(module).__name__, module) for each in self.classes
        )
