"""What stepwatch can and cannot do in a MindSpore model."""

from typing import Any, NoReturn

from mindspore import get_auto_parallel_context, nn

from stepwatch.api import advice
from stepwatch.api.host import Capability
from stepwatch.utils.errors import UnsupportedError

NAME = "MindSpore"
ADVICE = {
    advice.LEARNING_RATE: "`learning_rate=`",
    advice.STEP_SCHEDULER: "the first values of its schedule",
    advice.SPLIT_DATA: "Give the dataset `num_shards` and `shard_id`",
    advice.DROP_LAST: "Pass `drop_remainder=True` to `batch`",
    advice.KEEP_SCHEDULER: "Pass the schedule to the optimizer",
}

_ONE_CALL = "MindSpore computes a whole step in one call"
_ALWAYS: dict[Capability, str] = {
    "updates": f"{_ONE_CALL}, which stepwatch can neither skip nor clip",
    "reruns": f"{_ONE_CALL}, which includes the update",
    "own_time": f"{_ONE_CALL}, including the waits for other ranks",
    "activations": f"{_ONE_CALL}, which may be a compiled graph",
    "snapshots": "stepwatch cannot take snapshots of a MindSpore model",
    **dict.fromkeys(("torch", "layers", "precision", "flops"), "only torch trainers have that"),
}
_STOCK_STEPS = (nn.TrainOneStepCell.construct, nn.TrainOneStepWithLossScaleCell.construct)


def lacks(cell: Any) -> dict[Capability, str]:
    """Return each missing capability with the reason. `cell` is the training network."""
    found = dict(_ALWAYS)
    if getattr(cell, "optimizer", None) is None:
        found["learning_rates"] = found["statistics"] = "the training network has no `optimizer`"
    elif not hasattr(cell, "grad_reducer"):
        found["statistics"] = "the training network has no `grad_reducer` to measure gradients in"
    elif not is_stock(cell) and _scales_loss(cell):
        found["statistics"] = (
            f"{type(cell).__name__} scales the loss, and may unscale the gradients before or after "
            "it reduces them"
        )
    if is_model_parallel():
        reason = "stepwatch is not tested with MindSpore's automatic or hybrid parallelism"
        found["statistics"] = found["checkpoints"] = reason
    return found


def refuse_sink_mode() -> NoReturn:
    raise UnsupportedError(
        "stepwatch cannot watch dataset sink mode, in which many steps run between two callbacks. "
        "Pass dataset_sink_mode=False."
    )


def is_stock(cell: Any) -> bool:
    """Whether the cell runs a built-in step, which reduces the gradients and does not clip them."""
    return type(cell).construct in _STOCK_STEPS


def is_model_parallel() -> bool:
    return get_auto_parallel_context("parallel_mode") not in ("stand_alone", "data_parallel")


def _scales_loss(cell: Any) -> bool:
    if getattr(cell, "loss_scaling_manager", None) is not None:
        return True
    return float(getattr(cell, "scale_sense", None) or getattr(cell, "sens", None) or 1) != 1
