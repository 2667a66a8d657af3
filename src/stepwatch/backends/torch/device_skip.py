"""Lets a GPU skip an update by itself, so that the CPU need not wait for the step's results."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

_FUSED = (Adam, AdamW, SGD, Adagrad)


def runs_ahead(device: torch.device) -> bool:
    """Whether the CPU only queues this device's work. Elsewhere there is no wait to save."""
    return device.type == "cuda"


class FusedSkip:
    """A fused optimizer changes nothing if its `found_inf` is 1, as `GradScaler` relies on."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def is_possible(self) -> bool:
        return all(map(_skips_cleanly, self._optimizers))

    def skip_unless_finite(self, values: Sequence[Tensor]) -> Tensor:
        is_skipped = ~torch.cat(list(values)).isfinite().all()
        found_inf = is_skipped.float()
        for optimizer in self._optimizers:
            vars(optimizer)["found_inf"] = found_inf
        return is_skipped

    def end_step(self) -> None:
        for optimizer in self._optimizers:
            vars(optimizer).pop("found_inf", None)


def _skips_cleanly(optimizer: Optimizer) -> bool:
    """A subclass or a hook might change the weights beside the kernel."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    # SGD would leave a new momentum buffer unwritten.
    lacks_momentum = not optimizer.state and any(g.get("momentum") for g in optimizer.param_groups)
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return type(optimizer) in _FUSED and is_fused and not (has_hooks or lacks_momentum)
