"""The capabilities that stepwatch lacks in each set-up of the `Trainer`."""

from typing import Any

import transformers
from packaging.version import Version
from transformers.trainer_utils import has_length

from stepwatch.api import advice
from stepwatch.api.health import Objective
from stepwatch.api.host import Capability
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.zero import backend as zero_backend
from stepwatch.backends.torch.zero.internals import why_unknown
from stepwatch.hosts.common.attachment import INSIDE_THE_UPDATE
from stepwatch.hosts.huggingface import internals
from stepwatch.utils.errors import UnsupportedError
from stepwatch.utils.messages import warn

NAME = "Hugging Face Trainer"
ADVICE = {
    advice.LEARNING_RATE: "`learning_rate`",
    advice.STEP_SCHEDULER: "the schedule's `warmup_steps` and `lr_scheduler_type`",
    advice.CLIP: "set `max_grad_norm`",
    advice.SPLIT_DATA: "Let the Trainer build the loader",
    advice.DROP_LAST: "Set `dataloader_drop_last=True`",
    advice.KEEP_SCHEDULER: "Pass the scheduler in `optimizers=`, or count from `state.global_step`",
}

_ENDS_STREAMS_SINCE = Version("5.27.1")
_TESTED = ("NO", "FSDP", "DEEPSPEED")


def check_version(trainer: Any, *, saves: bool) -> None:
    """Say now what this version of transformers lacks, and not at the first save or resume."""
    version = f"transformers {transformers.__version__}"
    if missing := _missing(trainer, internals.FOR_TRAINING):
        raise UnsupportedError(f"{version} has no Trainer.{missing}. stepwatch needs 4.57 or 5.x.")
    is_stream = trainer.train_dataset is not None and not has_length(trainer.train_dataset)
    is_older = Version(transformers.__version__) < _ENDS_STREAMS_SINCE
    if is_older and is_stream and trainer.args.gradient_accumulation_steps > 1:
        warn(
            f"{version} makes no update from a stream's last batches, and adds their gradients to "
            f"the next epoch's first. {_ENDS_STREAMS_SINCE} does not."
        )
    if saves and not hasattr(trainer, internals.INIT_STATE):
        warn(
            f"with {version}, a resume is exact only with the same batch size, accumulation and "
            "number of ranks, since its Trainer cannot be told where in an epoch to continue"
        )


def lacks(trainer: Any) -> dict[Capability, str]:
    """DeepSpeed's engine is built when training begins, so each launch calls this again."""
    if reason := _why_updates_are_hidden(trainer):
        return dict.fromkeys((*INSIDE_THE_UPDATE, "checkpoints", "layers"), reason)
    found = dict(zero_backend.LACKS) if trainer.is_deepspeed_enabled else {}
    if missing := _missing(trainer, internals.FOR_CHECKPOINTS):
        found["checkpoints"] = f"transformers {transformers.__version__} has no Trainer.{missing}"
    return found


def objective(trainer: Any) -> Objective | None:
    """TRL's online trainers score their own samples with reward functions or a reward model."""
    is_trl = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    is_online = any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model"))
    return "reinforcement" if is_trl and is_online else None


def _missing(trainer: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if not hasattr(trainer, name)), None)


def _why_updates_are_hidden(trainer: Any) -> str | None:
    kind = trainer.accelerator.distributed_type.value
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.is_deepspeed_enabled:
        if not trainer.accelerator.state.deepspeed_plugin.zero_stage:
            return "stepwatch knows DeepSpeed's ZeRO 1, 2 and 3, and this is stage 0"
        engine = trainer.model_wrapped
        if wrappers.is_deepspeed(engine) and (reason := why_unknown(engine)):
            return reason
    if "lomo" in optimizer or "layerwise" in optimizer:
        return f"the optimizer {optimizer} updates during the backward pass"
    if kind not in _TESTED and not kind.startswith("MULTI_"):
        return f"stepwatch is not tested with {kind}"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        return "stepwatch is not tested with FSDP1 in this trainer"
    if getattr(trainer.args, "mp_parameters", None):
        return "stepwatch is not tested with SageMaker model parallelism"
    if any(getattr(trainer, f"get_{split}_size", int)() > 1 for split in ("tp", "cp", "sp")):
        return (
            "stepwatch is not tested with tensor, context or sequence parallelism in this trainer"
        )
    return None
