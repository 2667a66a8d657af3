"""The model and the optimizers of a hand-written loop, and the backend that fits them."""

from collections.abc import Mapping
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from stepwatch.api.host import Capability, Host
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.parameters import Cover
from stepwatch.backends.torch.zero import backend as zero_backend
from stepwatch.backends.torch.zero.internals import why_unknown
from stepwatch.hosts.common import pipeline, prepared
from stepwatch.utils.errors import ConfigError, UnsupportedError


class Trained:
    """Checks what `Watch` or `observe` is given. Build it on all ranks.

    Attributes:
        deepspeed: The DeepSpeed engine, if the model is one.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "Put several models into an nn.ModuleDict."
            )
        self.deepspeed: Any = model if wrappers.is_deepspeed(model) else None
        self.optimizers: list[Optimizer] = list(map(prepared.plain_optimizer, as_list(optimizer)))
        if self.deepspeed:
            if reason := why_unknown(self.deepspeed):
                raise UnsupportedError(reason)
            self.optimizers = [cast(Any, self.deepspeed).optimizer.optimizer]
        elif any(map(_is_deepspeeds, [*model.modules(), *model.parameters(), *self.optimizers])):
            raise ConfigError("with DeepSpeed, the model must be one engine, as initialize returns")
        if not self.optimizers:
            raise ConfigError("stepwatch needs at least one optimizer")
        for each in self.optimizers:
            if not isinstance(each, Optimizer):
                name = type(each).__name__
                raise ConfigError(f"optimizer must be a torch.optim.Optimizer, got {name}")
        self.pipeline = pipeline.Pipeline.find(model, self.optimizers)
        self.model = self.pipeline.model if self.pipeline else model

    @property
    def lacks(self) -> dict[Capability, str]:
        if any(map(wrappers.is_fsdp1, self.model.modules())):
            return {
                "checkpoints": "stepwatch cannot save a model under FSDP1; use fully_shard",
                "layers": "FSDP1 flattens the layers' weights; use fully_shard",
                "reruns": "stepwatch is not tested with reruns under FSDP1; use fully_shard",
            }
        return dict(
            zero_backend.LACKS if self.deepspeed else pipeline.LACKS if self.pipeline else {}
        )

    def backend(
        self, *, scaler: Any, cover: Cover, accumulates: bool, data_parallel_size: int | None
    ) -> TorchBackend:
        if self.deepspeed:
            return zero_backend.ZeroBackend(self.deepspeed)
        stages = self.pipeline
        return TorchBackend(
            self.model,
            self.optimizers,
            scaler=scaler,
            autocast=prepared.autocast_of(self.model),
            cover=cover,
            accumulates=accumulates,
            data_parallel_size=data_parallel_size
            or (stages.data_parallel_size if stages else None),
            layout=stages.layout if stages else None,
        )

    def host(
        self, backend: TorchBackend, name: str, lacks: Mapping[Capability, str], **fields: Any
    ) -> Host:
        weight = self.pipeline.count_weight if self.pipeline else 1
        packages = ["deepspeed"] if self.deepspeed else []
        return backend.host(name, lacks=lacks, count_weight=weight, packages=packages, **fields)


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_deepspeeds(part: Any) -> bool:
    is_partitioned = hasattr(part, "ds_tensor") or hasattr(part, "_hp_mapping")
    return is_partitioned or wrappers.is_deepspeed(part) or hasattr(part, "fp16_groups")


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)
