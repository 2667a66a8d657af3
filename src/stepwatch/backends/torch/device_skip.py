"""Lets a GPU skip an update by itself, so that the CPU need not wait for the step's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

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
        groups = (group["params"] for each in self._optimizers for group in each.param_groups)
        device = next(filter(None, groups))[0].device
        # The loss may have been computed on the CPU, or on another GPU.
        joined = torch.cat([each.to(device, non_blocking=True) for each in values])
        is_skipped = (joined - joined).sum().isnan()  # `isfinite` alone is four kernels.
        found_inf = is_skipped.float()
        for optimizer in self._optimizers:
            vars(optimizer)["found_inf"] = found_inf
        return is_skipped

    def end_step(self) -> None:
        for optimizer in self._optimizers:
            vars(optimizer).pop("found_inf", None)


def _skips_cleanly(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    if type(optimizer) not in _FUSED or not all(group.get("fused") for group in groups):
        return False
    # SGD would leave a new momentum buffer unwritten.
    with_momentum = (each for group in groups if group.get("momentum") for each in group["params"])
    has_buffers = all(each in optimizer.state or not each.requires_grad for each in with_momentum)
    return has_buffers and not _runs_other_code(optimizer)


def _runs_other_code(optimizer: Optimizer) -> bool:
    """A hook or a wrapper might change the weights beside the kernel. A scheduler's only counts."""
    step: Any = vars(optimizer).get("step")
    is_schedulers = (
        getattr(step, "__globals__", None) is vars(lr_scheduler)
        and step.__wrapped__ is type(optimizer).step
    )
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    has_hooks = any([*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks])
    return has_hooks or not (step is None or is_schedulers)
