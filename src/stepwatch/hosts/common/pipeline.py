"""A rank's stages in a pipeline of `torch.distributed.pipelining`."""

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.api.host import Capability
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.backends.torch.sharded_norms import Layout

SCHEDULES = "torch.distributed.pipelining.schedules"

_APART = "each stage of a pipeline has only some of the layers"
LACKS: dict[Capability, str] = {
    **dict.fromkeys(("inspector", "layers", "activations", "flops"), _APART),
    "reruns": "stepwatch cannot run a pipeline's schedule again",
    "own_time": "the stages of a pipeline wait for each other within their passes",
}


def schedules() -> list[Any]:
    """Nothing leads from a module to its stage, so this looks at all objects, once."""
    cls = getattr(sys.modules.get(SCHEDULES), "_PipelineSchedule", None)
    return [each for each in gc.get_objects() if issubclass(type(each), cls)] if cls else []


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


class Pipeline:
    """Build it on all ranks.

    Attributes:
        model: This rank's layers. If the stages use the same names, they get a prefix, `stage<i>.`.
        about: The shapes and the tied weights of all stages, for a checkpoint's manifest.
    """

    def __init__(self, schedule: Any, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.schedule, stages = schedule, stages_of(schedule)
        self.size: int = stages[0].group_size
        self.is_first = any(each.is_first for each in stages)
        self._is_last = any(each.is_last for each in stages)
        ranks = TorchRanks(nn.Module(), stages[0].device)
        self.data_parallel_size = wrappers.data_parallel_size(model, ranks.world_size // self.size)
        index = min(each.stage_index for each in stages)
        own = Parameters(model, optimizers, "model").names
        by_stage = dict(sorted(ranks.gather([index, own]).values()))
        names = [name for each in by_stage.values() for name in each]
        self.model = model
        if len(set(names)) < len(names):
            self.model = nn.ModuleDict({f"stage{index}": model})
        message = [
            index,
            Parameters(self.model, optimizers, "model").names,
            weights.about(self.model),
        ]
        everyone = sorted(ranks.gather(message).values(), key=lambda each: each[0])
        self.layout = Layout(self.model, ranks.world_size, self.size)
        self.layout.names = list(dict.fromkeys(name for each in everyone for name in each[1]))
        self.about = {
            part: {key: value for each in everyone for key, value in each[2][part].items()}
            for part in ("shapes", "tied")
        }

    @classmethod
    def find(cls, model: nn.Module, optimizers: Sequence[Optimizer]) -> "Pipeline | None":
        own = set(model.modules())
        for schedule in schedules():
            stages = stages_of(schedule)
            is_ours = any(wrappers.unwrap(each.submod) in own for each in stages)
            if is_ours and schedule._has_backward and stages[0].group_size > 1:
                return cls(schedule, model, optimizers)
        return None

    @property
    def count_weight(self) -> int:
        return self.size * self.is_first

    @property
    def is_training(self) -> bool:
        """A schedule's `eval` calls its `step` too."""
        return bool(self.schedule._has_backward)

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Tensor | None]:
        """Call the schedule's `step`. Return its result, and on the last stage the batch's loss."""
        losses = kwargs["losses"] = [] if kwargs.get("losses") is None else kwargs["losses"]
        result = step(*args, **kwargs)
        if not (self._is_last and losses):
            return result, None
        stacked = torch.stack([each.detach().float() for each in losses])
        # With `scale_grads`, the schedule divides the gradients by the number of micro-batches.
        return result, stacked.mean() if self.schedule.scale_grads else stacked.sum()


def batch_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the tensors in a call of a schedule's `step`, or `None` if it is given none."""
    named = {key: value for key, value in kwargs.items() if isinstance(value, Tensor)}
    return (*args, named) if args and named else named or args or None
