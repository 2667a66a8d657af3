"""The parameters that a run's statistics cover."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.hosts.pytorch import wrappers


class Parameters:
    """Each parameter once, under its first name, in the order in which the host clips them.

    That is the model's order followed by whatever else the optimizers hold, or with
    `optimized_only` the optimizers' own.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, optimized_only: bool = False
    ) -> None:
        self.model = model
        self._optimizers = optimizers
        self._optimized_only = optimized_only
        self._group_sizes: list[int] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Take in parameters that an optimizer has gained, as in gradual unfreezing."""
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        sizes = [len(group) for group in groups]
        if sizes == self._group_sizes:
            return
        self._group_sizes = sizes

        for module in self.model.modules():
            if wrappers.is_fsdp2(module):
                # After a forward pass a module may still hold its gathered stand-ins.
                module.reshard()  # type: ignore[operator]
        in_model: dict[Tensor, str] = {}
        for name, parameter in wrappers.named_parameters(self.model):
            in_model.setdefault(parameter, name)
        optimized = {
            parameter: in_model.get(parameter, f"group{number}.param{index}")
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group)
        }
        covered = optimized if self._optimized_only else in_model | optimized
        self.names = tuple(covered.values())
        self.tensors = list(covered)
        self.are_the_models = list(map(id, covered)) == list(map(id, in_model))
        self.unoptimized = [tensor for tensor in covered if tensor not in optimized]
