"""What is known about one training step."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwatch.api.arrays import Scalar


class Counts(NamedTuple):
    """The size of a micro-batch, as numbers or one-element tensors. `None` means unknown.

    Attributes:
        samples: The number of samples.
        tokens: The number of tokens, without padding.
        positions: The number of tokens, including padding.
    """

    samples: Scalar | None = None
    tokens: Scalar | None = None
    positions: Scalar | None = None


class Vitals(NamedTuple):
    """A step's loss and gradient norm as floats, the same on every rank. `None` means unknown.

    Attributes:
        loss: The mean over ranks.
        grad_norm: The global norm before clipping. If the ranks disagree, the worst one.
        losses: Each rank's own loss.
        grad_norms: The norm that each rank measured after the reduction. Normally they are all
            equal.
        held_back: For each rank, how many optimizers the loss scaler will not step after an
            overflow.
    """

    loss: float | None
    grad_norm: float | None
    losses: tuple[float | None, ...]
    grad_norms: tuple[float | None, ...]
    held_back: tuple[float, ...]


class Turn(NamedTuple):
    """One optimizer's finished update, in a step that has several.

    Attributes:
        optimizer: Its index in `run.optimizers`, or `None` if all optimizers stepped together.
        loss: Its loss, averaged over ranks.
        vitals: Its loss and norm on each rank, as in `Update`.
        skipped: Whether a callback skipped it.
        clip_norm: The norm that it was clipped to, as in `run.host.statistics`.
        edited_norm: Its norm after the hooks' edits, as in `run.host.statistics`.
    """

    optimizer: int | None
    loss: Scalar | None
    vitals: Vitals | None
    skipped: bool
    clip_norm: float | None
    edited_norm: Scalar | None


@dataclass(slots=True)
class Update:
    """The step in progress, or between steps the last one completed. `None` means unknown.

    If optimizers step in turn, the hooks from `on_gradients` to `on_after_update` are called for
    each turn, and `loss`, `vitals` and `skipped` describe that turn. From `on_step_end` on, `loss`
    and `vitals` are the first optimizer's, and `skipped` is true if any turn was skipped.

    Attributes:
        micro_batches: How many micro-batches have started.
        attempt: 1, or more while `run.host.reruns` has the step run again.
        data_wait_s: How many seconds this rank waited for them.
        loss: The mean loss over ranks, as a number or a tensor. This and the counts below are set
            from `on_before_update` on.
        local_loss: This rank's own loss.
        local_weight: The factor on this rank's loss. It differs from 1 if the trainer averages over
            the tokens of all ranks, and this rank has more or fewer than the others.
        samples: The samples in this step, over all ranks.
        tokens: The tokens in this step, over all ranks, without padding.
        padded_tokens: The tokens including padding.
        vitals: The loss and norm of each rank. Set if any callback has `"vitals"` in its `needs`.
        skipped: Whether a callback skipped the update. Final from `on_step_end` on.
        duration_s: This rank's time for the step, without evaluation and saving. Set from
            `on_step_end` on.
        optimizer: During one optimizer's turn, its index in `run.optimizers`. Otherwise `None`.
        groups: During such a turn, the numbers of its parameter groups among those of all
            optimizers. Otherwise `None`.
        turns: The turns that have ended. It stays empty in a step with a single update.
    """

    micro_batches: int = 0
    data_wait_s: float | None = None
    loss: Scalar | None = None
    local_loss: Scalar | None = None
    local_weight: Scalar = 1.0
    samples: int | None = None
    tokens: int | None = None
    padded_tokens: int | None = None
    vitals: Vitals | None = None
    skipped: bool = False
    duration_s: float = 0.0
    attempt: int = 1
    optimizer: int | None = None
    groups: range | None = None
    turns: list[Turn] = field(default_factory=list)

    @property
    def spares_loss_scale(self) -> bool:
        """True for a skipped step with a non-finite loss, which must not lower the loss scale."""
        return self.skipped and self.vitals is not None and is_nonfinite(self.vitals.loss)


def is_nonfinite(value: float | None) -> bool:
    return value is not None and not math.isfinite(value)
