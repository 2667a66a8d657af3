"""The capabilities that stepwatch lacks in each set-up of Composer."""

from typing import Any

from stepwatch.api import advice
from stepwatch.api.host import Capability
from stepwatch.backends.torch import wrappers
from stepwatch.hosts.common.attachment import INSIDE_THE_UPDATE

NAME = "Composer"
ADVICE = {
    advice.STEP_SCHEDULER: "the scheduler's `t_warmup`",
    advice.CLIP: "add `GradientClipping`",
    advice.SPLIT_DATA: "Pass `sampler=composer.utils.dist.get_sampler(dataset)`",
    advice.KEEP_SCHEDULER: "Pass the scheduler in `schedulers=`",
}

_SEVERAL_PASSES = ("LBFGS", "SAMOptimizer")


def lacks(state: Any) -> dict[Capability, str]:
    if layout := _untested_layout(state):
        reason = f"stepwatch is not tested with {layout} in this trainer"
        return dict.fromkeys((*INSIDE_THE_UPDATE, "checkpoints", "layers"), reason)
    for cls in (cls for each in state.optimizers for cls in type(each).__mro__):
        if cls.__name__ in _SEVERAL_PASSES:
            reason = f"{cls.__name__} computes several gradients for one update"
            found = dict.fromkeys(INSIDE_THE_UPDATE, reason)
            if cls.__name__ == "SAMOptimizer":
                found["checkpoints"] = "Composer does not save the optimizer inside SAMOptimizer"
            return found
    return {}


def _untested_layout(state: Any) -> str | None:
    if state.device.dist_backend == "xla":
        return "XLA"
    if state.tp_config is not None:
        return "tensor parallelism"
    return "FSDP1" if any(map(wrappers.is_fsdp1, state.model.modules())) else None
