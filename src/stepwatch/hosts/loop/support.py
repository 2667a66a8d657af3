"""Validates the arguments of `Watch`, and says which capabilities its set-up lacks."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepwatch.api.host import Capability
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.precision import is_active
from stepwatch.utils.errors import ConfigError, UnsupportedError
from stepwatch.utils.imports import is_instance

NAME = "the plain loop"

# These wrappers have their own scaler, accumulation and backward call, which Watch cannot see.
_PREPARED = (
    ("Accelerate", "accelerate.optimizer", "AcceleratedOptimizer"),
    ("Accelerate", "accelerate.scheduler", "AcceleratedScheduler"),
    *(
        ("Fabric", f"{package}.wrappers", name)
        for package in ("lightning.fabric", "lightning_fabric")
        for name in ("_FabricModule", "_FabricOptimizer")
    ),
)


class Setup:
    """The model, the optimizers and the other training objects of a `Watch`, validated."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        scheduler: Any,
        scaler: GradScaler | None,
        clip_norm: float | None,
        accumulate: int,
        state: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "Put several models into an nn.ModuleDict."
            )
        for part in [model, *_as_list(optimizer), *_as_list(scheduler)]:
            _refuse_prepared(part)
        self.model = model
        self.optimizers = [_checked_optimizer(each) for each in _as_list(optimizer)]
        if not self.optimizers:
            raise ConfigError("Watch needs at least one optimizer")
        self.schedulers = [_checked_scheduler(each) for each in _as_list(scheduler)]
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise ConfigError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
        self.scaler = scaler if is_active(scaler) else None
        is_number = isinstance(clip_norm, int | float) and not isinstance(clip_norm, bool)
        if clip_norm is not None and not (is_number and clip_norm > 0):
            raise ConfigError(
                f"clip_norm must be above 0, or None for no clipping; got {clip_norm!r}"
            )
        self.clip_norm = None if clip_norm == math.inf else clip_norm
        self.accumulate = checked_count("accumulate", accumulate)
        self.state = dict(state or {})
        for name, value in self.state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise ConfigError(f"state[{name!r}] needs state_dict() and load_state_dict()")

    def backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward(**options)


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _refuse_prepared(part: Any) -> None:
    for library, module, name in _PREPARED:
        if is_instance(part, module, name):
            raise UnsupportedError(
                f"Watch cannot drive what {library} has prepared ({type(part).__name__}). Give it "
                "the plain optimizer and scheduler, and a model that is plain or wrapped by torch; "
                "then use Watch's accumulate=, scaler= and clip_norm= instead."
            )


def _checked_optimizer(optimizer: Any) -> Optimizer:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer must be a torch.optim.Optimizer, got {name}")
    if needed := _required_arguments(optimizer):
        raise UnsupportedError(f"Watch cannot drive {name}: its step() needs {needed[0]!r}")
    return optimizer


def _checked_scheduler(scheduler: Any) -> Any:
    name = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        raise ConfigError(f"scheduler must have a step() method, got {name}")
    if needed := _required_arguments(scheduler):
        raise ConfigError(
            f"Watch steps a scheduler after every update, but {name}.step() needs {needed[0]!r}. "
            "Pass it in state= instead, and step it yourself."
        )
    return scheduler


def _required_arguments(stepped: Any) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(stepped.step).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.name != "self"
    ]


def lacks(setup: Setup) -> dict[Capability, str]:
    if any(map(wrappers.is_fsdp1, setup.model.modules())):
        return {
            "checkpoints": "stepwatch cannot save a model under FSDP1; use fully_shard",
            "layers": "FSDP1 flattens the layers' weights; use fully_shard",
            "reruns": "stepwatch is not tested with reruns under FSDP1; use fully_shard",
        }
    return {}
