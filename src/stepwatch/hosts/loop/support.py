"""Validates the arguments of `Watch`, and takes over those of Accelerate, Fabric or DeepSpeed."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler

from stepwatch.api import advice
from stepwatch.backends.torch.closures import required_arguments
from stepwatch.backends.torch.parameters import Cover
from stepwatch.backends.torch.precision import is_active
from stepwatch.hosts.common import prepared
from stepwatch.hosts.common.training import Trained, as_list, checked_count
from stepwatch.utils.errors import ConfigError, UnsupportedError
from stepwatch.utils.imports import is_instance

NAME = "the plain loop"
ADVICE = {
    advice.STEP_SCHEDULER: "pass the scheduler in `scheduler=`",
    advice.CLIP: "set `clip_norm=`",
    advice.COUNT_SAMPLES: "Use watch.batches(), or give SpeedMonitor a count_samples function",
    advice.SHOW_BATCH: "pass the batch to watch.backward()",
    advice.KEEP_STATE: "pass it in state= to Watch or keep it in a callback",
    advice.KEEP_SCHEDULER: (
        "Pass the scheduler in scheduler= or state=, or count from watch.clock.step"
    ),
}

_ARGUMENT_OF = {"Accelerate": "accelerator", "Fabric": "fabric"}
_TESTED_IN_ACCELERATE = ("NO", "MULTI_", "FSDP", "DEEPSPEED")


class Setup(Trained):
    """The model, the optimizers and the other training objects of a `Watch`, validated.

    Attributes:
        schedulers: The plain schedulers, whose state is saved.
        stepped_schedulers: The same as the script gave them, which `Watch` steps.
        cover: The order in which the unwatched loop would clip the gradients.
    """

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
        accelerator: Any = None,
        fabric: Any = None,
        defer_reduction: bool | None = None,
    ) -> None:
        super().__init__(model, optimizer)
        self.accelerator, self.fabric = accelerator, fabric
        if not isinstance(defer_reduction, bool | None):
            raise ConfigError(f"defer_reduction must be a bool or None, got {defer_reduction!r}")
        self.defer_reduction = defer_reduction
        self.given_optimizers = as_list(optimizer)
        self._check_library([model, *self.given_optimizers, *as_list(scheduler)])
        # A DeepSpeed engine steps and saves its own scheduler.
        own = self.deepspeed.lr_scheduler if self.deepspeed else None
        given = [each for each in as_list(scheduler) if prepared.plain_scheduler(each) is not own]
        self.schedulers = [_checked_scheduler(prepared.plain_scheduler(each)) for each in given]
        self.stepped_schedulers = self.schedulers if self.deepspeed else given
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
        self.cover: Cover = "groups" if fabric else "optimized"
        self.state = dict(state or {})
        for name, value in self.state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise ConfigError(f"state[{name!r}] needs state_dict() and load_state_dict()")
        self._take_over()

    def backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        """Divide the loss for accumulation, scale it, and run the backward pass."""
        if self.deepspeed:
            self.deepspeed.backward(loss, **options)
            return
        loss = loss / self.accumulate if self.accumulate > 1 else loss
        if self.fabric:
            self.fabric.backward(loss, **options)
        else:
            (self.scaler.scale(loss) if self.scaler else loss).backward(**options)

    def _check_library(self, parts: list[Any]) -> None:
        accelerator, fabric = self.accelerator, self.fabric
        if accelerator is not None and fabric is not None:
            raise ConfigError("give accelerator= or fabric=, not both")
        if accelerator is not None:
            if not is_instance(accelerator, "accelerate.accelerator", "Accelerator"):
                raise ConfigError(f"accelerator must be an Accelerator, got {accelerator!r}")
            if not accelerator.distributed_type.value.startswith(_TESTED_IN_ACCELERATE):
                raise UnsupportedError(f"Watch is not tested with {accelerator.distributed_type}")
        if fabric is not None:
            if not hasattr(fabric, "setup_dataloaders"):
                raise ConfigError(f"fabric must be a Fabric, got {fabric!r}")
            if any(
                kind in (name := type(fabric.strategy).__name__) for kind in ("XLA", "DeepSpeed")
            ):
                raise UnsupportedError(f"Watch is not tested with Fabric's {name}")
        for part in parts:
            library = prepared.library_of(part)
            if library and getattr(self, argument := _ARGUMENT_OF[library]) is None:
                raise UnsupportedError(
                    f"{library} has prepared this {type(part).__name__}, so Watch needs its scaler "
                    f"and accumulation too. Pass {argument}={argument}."
                )

    def _take_over(self) -> None:
        """Use the settings that the library has, and refuse others."""
        if engine := self.deepspeed:
            self._agree("DeepSpeed", engine.gradient_accumulation_steps(), None, is_fixed=True)
            limit = engine.gradient_clipping() or None
            if self.clip_norm not in (None, limit):
                raise ConfigError(
                    f"clip_norm={self.clip_norm}, but DeepSpeed clips by its gradient_clipping, "
                    f"which is {limit}. Set it there."
                )
            self.clip_norm = limit
        elif accelerator := self.accelerator:
            self._agree("Accelerate", accelerator.gradient_accumulation_steps, accelerator.scaler)
            if self.defer_reduction is None:
                self.defer_reduction = not prepared.reduces_each_batch(accelerator)
        elif self.fabric:
            self._agree("Fabric", 1, getattr(self.fabric.strategy.precision, "scaler", None))
        if self.pipeline and (self.scaler or self.accumulate > 1):
            raise ConfigError(
                "a pipeline's schedule runs the backward passes, so Watch takes no scaler= or "
                "accumulate= with it. Raise n_microbatches instead."
            )

    def _agree(self, library: str, accumulate: int, scaler: Any, *, is_fixed: bool = False) -> None:
        if self.scaler not in (None, scaler):
            raise ConfigError(f"{library} does the loss scaling, so leave scaler= out")
        self.scaler = scaler if is_active(scaler) else None
        if accumulate > 1 or is_fixed:
            if self.accumulate not in (1, accumulate):
                raise ConfigError(
                    f"accumulate={self.accumulate}, but {library} has gradient_accumulation_steps="
                    f"{accumulate}. Leave accumulate= out."
                )
            self.accumulate = accumulate


def _checked_scheduler(scheduler: Any) -> Any:
    name = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        raise ConfigError(f"scheduler must have a step() method, got {name}")
    if needed := required_arguments(scheduler):
        raise ConfigError(
            f"Watch steps a scheduler after every update, but {name}.step() needs {needed[0]!r}. "
            "Pass it in state= instead, and step it yourself."
        )
    return scheduler
