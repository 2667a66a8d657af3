"""The capabilities that stepwatch lacks in each set-up of Lightning."""

from typing import Any

from torch.optim import LBFGS

from stepwatch.api.host import Capability
from stepwatch.hosts.common.attachment import INSIDE_THE_UPDATE

NAME = "Lightning"

_TESTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}


def lacks(trainer: Any, module: Any) -> dict[Capability, str]:
    """`module` and the optimizers may not be known yet, so each launch calls this again."""
    if reason := _why_strategy_is_unknown(trainer):
        return dict.fromkeys((*INSIDE_THE_UPDATE, "checkpoints", "layers"), reason)
    reason = _why_updates_are_hidden(trainer, module)
    return dict.fromkeys(INSIDE_THE_UPDATE, reason) if reason else {}


def _why_strategy_is_unknown(trainer: Any) -> str | None:
    strategies = [cls.__name__ for cls in type(trainer.strategy).__mro__]
    if "DeepSpeedStrategy" in strategies:
        return "DeepSpeed clips and updates inside its own engine"
    if not _TESTED.intersection(strategies) or any("XLA" in name for name in strategies):
        return f"stepwatch is not tested with {strategies[0]} in this trainer"
    return None


def _why_updates_are_hidden(trainer: Any, module: Any) -> str | None:
    if module is not None and not module.automatic_optimization:
        return "under manual optimization the module updates where stepwatch cannot see it"
    if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
        return "LBFGS computes several gradients for one update"
    return None
