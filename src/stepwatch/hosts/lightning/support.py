"""The capabilities that stepwatch lacks in each set-up of Lightning."""

from typing import Any

from stepwatch.api import advice
from stepwatch.api.host import Capability
from stepwatch.backends.torch.closures import evaluates_again
from stepwatch.hosts.common.attachment import INSIDE_THE_UPDATE

NAME = "Lightning"
ADVICE = {
    advice.STEP_SCHEDULER: 'that the scheduler has `"interval": "step"`',
    advice.CLIP: "set `gradient_clip_val`",
    advice.SPLIT_DATA: "Leave `use_distributed_sampler` on",
    advice.KEEP_STATE: "save it in `on_save_checkpoint` or keep it in a callback",
    advice.KEEP_SCHEDULER: "Return the scheduler from `configure_optimizers`",
}

_TESTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}


def lacks(trainer: Any, module: Any) -> dict[Capability, str]:
    """`module` and the optimizers may not be known yet, so each launch calls this again."""
    if reason := _why_strategy_is_unknown(trainer):
        return dict.fromkeys((*INSIDE_THE_UPDATE, "checkpoints", "layers"), reason)
    reason = why_observed(trainer, module)
    return {"reruns": reason} if reason else {}


def _why_strategy_is_unknown(trainer: Any) -> str | None:
    strategies = [cls.__name__ for cls in type(trainer.strategy).__mro__]
    if "DeepSpeedStrategy" in strategies:
        return "stepwatch is not tested with DeepSpeed in this trainer"
    if not _TESTED.intersection(strategies) or any("XLA" in name for name in strategies):
        return f"stepwatch is not tested with {strategies[0]} in this trainer"
    return None


def why_observed(trainer: Any, module: Any) -> str | None:
    """Return why Lightning's hooks do not show each update once, so that torch's calls must."""
    if module is not None and not module.automatic_optimization:
        return "under manual optimization the module makes its updates itself"
    if optimizer := next(filter(evaluates_again, trainer.optimizers), None):
        return f"{type(optimizer).__name__} computes several gradients for one update"
    return None
