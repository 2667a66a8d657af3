"""The capabilities that stepwatch lacks in each set-up of the `Trainer`."""

from typing import Any

from stepwatch.api.health import Objective
from stepwatch.api.host import Capability
from stepwatch.hosts.common.attachment import INSIDE_THE_UPDATE

NAME = "Hugging Face Trainer"

_TESTED = ("NO", "FSDP")


def lacks(trainer: Any) -> dict[Capability, str]:
    reason = _why_updates_are_hidden(trainer)
    return dict.fromkeys((*INSIDE_THE_UPDATE, "checkpoints", "layers"), reason) if reason else {}


def objective(trainer: Any) -> Objective | None:
    """TRL's online trainers score their own samples with reward functions or a reward model."""
    is_trl = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    is_online = any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model"))
    return "reinforcement" if is_trl and is_online else None


def _why_updates_are_hidden(trainer: Any) -> str | None:
    kind = trainer.accelerator.distributed_type.value
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed clips and updates inside its own engine"
    if "lomo" in optimizer or "layerwise" in optimizer:
        return f"the optimizer {optimizer} updates during the backward pass"
    if kind not in _TESTED and not kind.startswith("MULTI_"):
        return f"stepwatch is not tested with {kind}"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        return "stepwatch is not tested with FSDP1 in this trainer"
    if getattr(trainer.args, "mp_parameters", None):
        return "stepwatch is not tested with SageMaker model parallelism"
    if any(getattr(trainer, f"get_{split}_size")() > 1 for split in ("tp", "cp", "sp")):
        return (
            "stepwatch is not tested with tensor, context or sequence parallelism in this trainer"
        )
    return None
