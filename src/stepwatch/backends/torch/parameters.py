"""The parameters that a run's statistics cover."""

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.backends.torch import weights, wrappers

Cover: TypeAlias = Literal["model", "optimized", "groups"]
"""Which parameters the trainer clips, and in which order.

`model` is all of them. `optimized` is those in the optimizers, in the model's order, and `groups`
is the same in the optimizers' order. Parameters outside the model come after those in it.
"""


class Parameters:
    """Each parameter once, under its first name, in the order in which the trainer clips them."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], cover: Cover) -> None:
        self.model = model
        self._optimizers = optimizers
        self._cover = cover
        self._group_sizes: list[int] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Add parameters that an optimizer has gained, as in gradual unfreezing."""
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        sizes = list(map(len, groups))
        if sizes == self._group_sizes:
            return
        self._group_sizes = sizes

        weights.reshard(self.model)
        in_model: dict[Tensor, str] = {}
        for name, parameter in wrappers.named_parameters(self.model):
            in_model.setdefault(parameter, name)
        optimized = {
            parameter: in_model.get(parameter, f"group{number}.param{index}")
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group)
        }
        covered = optimized if self._cover == "groups" else in_model | optimized
        if self._cover == "optimized":
            covered = {tensor: name for tensor, name in covered.items() if tensor in optimized}
        self.names = tuple(covered.values())
        self.tensors = list(covered)
        self.are_the_models = list(map(id, covered)) == list(map(id, in_model))
        self.unoptimized = [tensor for tensor in in_model if tensor not in optimized]


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]
