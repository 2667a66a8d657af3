"""`CompressionMonitor`."""

from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.inspection import Layers
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.compression.quantization.recognition import (
    fake_quantizes_weight,
    is_really_quantized,
)
from stepwatch.compression.targets import find_weights, layers_of
from stepwatch.utils.errors import ConfigError


class CompressionMonitor(Callback):
    """Logs the model's measured sparsity, its share of quantized parameters and its size in bytes.

    The keys are `compression/sparsity`, `compression/quantized_share` and
    `compression/stored_bytes`.
    """

    needs = ("layers",)

    every: When = 100
    """When to measure: a number of steps, a time string or a schedule. The model is also measured
    when training ends, and again after a conversion to integers."""
    per_layer: bool = False
    """If true, also log each weight's share of zeros as `sparsity/<parameter>`."""

    def on_start(self, run: Run) -> None:
        self._has_trained = False

    def on_step_end(self, run: Run) -> None:
        if run.due(self.every):
            self._measure(run)

    def on_stage_end(self, run: Run) -> None:
        if run.stage == "train":
            self._has_trained = True
            self._measure(run)

    def on_close(self, run: Run) -> None:
        has_trained, self._has_trained = self._has_trained, False
        has_finished = has_trained and run.error is None
        if has_finished and any(map(is_really_quantized, run.model.parameters())):
            self._measure(run)

    def _measure(self, run: Run) -> None:
        layers = layers_of(run)
        modules = layers.modules()
        parameters = {id(each): each for each in run.model.parameters()}
        quantized = {key for key, each in parameters.items() if is_really_quantized(each)}
        quantized |= {
            id(each._parameters.get("weight"))
            for each in modules.values()
            if fake_quantizes_weight(each)
        }
        sizes = {key: each.numel() for key, each in parameters.items()}
        run.log(
            {
                "compression/quantized_share": sum(sizes.get(key, 0) for key in quantized)
                / sum(sizes.values()),
                "compression/stored_bytes": sum(map(_bytes, _stored(modules))),
            },
            reduce="none",
        )
        try:
            self._log_sparsity(run, layers, find_weights(modules, ["__ALL__"], []))
        except ConfigError:
            run.warn("compression/sparsity is not logged: the model has no weight matrix")

    def _log_sparsity(self, run: Run, layers: Layers, weights: dict[str, Any]) -> None:
        """Each rank counts the zeros in its own shards, and the `sum` reduction adds them up."""
        is_sharded = any(map(layers.is_sharded, weights.values()))
        zeros = {}
        for name, weight in weights.items():
            own = layers.local(weight)
            values = own.dequantize() if hasattr(own, "qdata") else own
            count = (values.numel() - values.count_nonzero()).double()
            zeros[name] = count / layers.copies(weight) if is_sharded else count
        device = next(iter(zeros.values())).device
        total = sum(each.to(device) for each in zeros.values())
        shares = {"compression/sparsity": total / sum(each.numel() for each in weights.values())}
        if self.per_layer:
            shares |= {f"sparsity/{name}": zeros[name] / weights[name].numel() for name in zeros}
        run.log(shares, reduce="sum" if is_sharded else "none")


def _stored(modules: dict[str, Any]) -> list[Any]:
    """Return the tensors that a `state_dict` holds, counting a tied tensor once."""
    tensors = {
        id(tensor): tensor
        for module in modules.values()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    return list(tensors.values())


def _bytes(tensor: Any) -> int:
    if is_really_quantized(tensor) and hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.element_size())
