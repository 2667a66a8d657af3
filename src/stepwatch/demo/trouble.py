"""The accidents that the demo stages."""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

# With fewer steps, the rules would not yet know what is normal.
_MIN_STEPS = 160
_LR_ACCIDENT_STEPS = 8
_LR_ACCIDENT_FACTOR = 300


class Trouble:
    """Says what it does, so that nobody takes it for a fault of the run's own."""

    def __init__(self, steps: int, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        is_long = steps >= _MIN_STEPS
        self._corrupt_at = 3 * steps // 10 if is_long else None
        self._accident_at = 11 * steps // 20 if is_long else None
        self._nan_at = 17 * steps // 20 if steps > 2 else None
        if not is_long:
            print(
                f"With {_MIN_STEPS} steps or more, the demo also stages a spike and a divergence."
            )

    def strike(self, step: int, text: Tensor, following: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Before `step`. Returns its batch, with a weight for each sample."""
        weights = torch.ones(len(text))
        if step == self._corrupt_at:
            _say(step, "a corrupt batch, whose bytes are all 0xFF")
            text, following = torch.full_like(text, 0xFF), torch.full_like(following, 0xFF)
        if step == self._nan_at:
            _say(step, "a batch in which one sample's weight is NaN")
            weights[0] = math.nan
        if step == self._accident_at:
            _say(
                step, f"{_LR_ACCIDENT_STEPS} steps at {_LR_ACCIDENT_FACTOR} times the learning rate"
            )
        if self._accident_at and 0 <= step - self._accident_at < _LR_ACCIDENT_STEPS:
            for group in self._optimizer.param_groups:
                group["lr"] *= _LR_ACCIDENT_FACTOR  # The scheduler sets it anew after the step.
        return text, following, weights


def _say(step: int, what: str) -> None:
    print(f"Injected on purpose at step {step}: {what}.\n", end="", flush=True)
