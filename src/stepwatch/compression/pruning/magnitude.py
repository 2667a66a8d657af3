"""`MagnitudePruningModifier`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

from stepwatch.api.run import Run
from stepwatch.compression.pruning.base import Pruning
from stepwatch.compression.pruning.curve import MultiStep, Sparsity, check_name, make_curve
from stepwatch.compression.pruning.structure import parse_structure
from stepwatch.compression.timeline import parse_time
from stepwatch.utils.errors import ArgumentError, Problem

_JUMP = 0.05
"""Taking this share of the remaining weights may move the loss, which the guards are told."""


def _check_structure(text: str) -> str:
    parse_structure(text)
    return text


class MagnitudePruningModifier(Pruning):
    """Prunes the smallest weights, more of them at each update, and holds them at zero for good."""

    stays_on = True

    final_sparsity: Sparsity | None = None
    """N:M and `multi_step` imply it."""
    init_sparsity: Sparsity = 0.0
    update_scheduler: Annotated[str, pydantic.AfterValidator(check_name)] = "cubic"
    """`linear`, `cubic`, `polynomial`, `polynomial_decay` or `multi_step`."""
    scheduler_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """`exponent`, or `steps` as pairs of a time and a sparsity."""
    mask_structure: Annotated[str, pydantic.AfterValidator(_check_structure)] = "unstructured"
    """Or `2:4`, `channel` (outputs), `filter` (inputs) or `block_<rows>,<columns>`."""
    apply_globally: bool = False
    """Rank the weights of all targets together, so that layers end with different sparsities."""

    def __post_init__(self) -> None:
        self._curve = make_curve(self.update_scheduler, self.scheduler_args)
        self._structure = parse_structure(self.mask_structure)
        self._steps = self._curve.steps if isinstance(self._curve, MultiStep) else []
        most = self._structure.most_sparsity
        implied = self._steps[-1][1] if self._steps else most if most < 1 else None
        final = implied if self.final_sparsity is None else self.final_sparsity
        if final is None:
            raise _fault("final_sparsity", "this argument is required")
        if implied is not None and not math.isclose(final, implied, abs_tol=0.01):
            raise _fault("final_sparsity", f"the other arguments lead to {implied:g}, not {final}")
        self._final = final if implied is None else implied
        if max(self.init_sparsity, *(level for _, level in self._steps), 0) > most:
            raise _fault("mask_structure", f"it allows a sparsity of {most:g} at most")
        if self.end is None and not self._steps and self.init_sparsity != self._final:
            raise _fault("end", "this argument is required. To prune at once, make it the start")
        for earlier, later in itertools.pairwise(parse_time(time) for time, _ in self._steps):
            if (earlier.unit == later.unit or not later.amount) and later.amount <= earlier.amount:
                raise _fault("scheduler_args", "the steps must be in the order of their times")

    def on_initialize(self, run: Run) -> None:
        super().on_initialize(run)
        self._masks.check_fits(self._structure)
        self._sparsity = self._announced = 0.0

    def on_start(self, run: Run) -> None:
        if self._sparsity:  # An edited recipe may ask for other masks of the same sparsity.
            self._sparsity = -1.0

    def on_update(self, run: Run, progress: float) -> None:
        self._prune(run, self._curve.sparsity(self.init_sparsity, self._final, progress, run.clock))

    def on_finalize(self, run: Run) -> None:
        super().on_finalize(run)
        if self._steps and self._sparsity != self._final:
            run.warn(f"pruning ended at {self._sparsity:g}, before the last of its steps")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "sparsity": self._sparsity, "announced": self._announced}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._sparsity, self._announced = state["sparsity"], state["announced"]

    def scheduled_times(self) -> Sequence[int | str]:
        return [*super().scheduled_times(), *(time for time, _ in self._steps)]

    def _prune(self, run: Run, sparsity: float) -> None:
        if sparsity == self._sparsity:
            return
        self._sparsity = sparsity
        self._masks.prune_smallest(sparsity, self._structure, globally=self.apply_globally)
        if sparsity - self._announced >= _JUMP * (1 - self._announced):
            self._announced = sparsity
            run.announce_model_change()

    def _lose_masks(self, run: Run, name: str) -> None:
        super()._lose_masks(run, name)
        self._masks.prune_smallest(self._sparsity, self._structure, globally=self.apply_globally)


def _fault(field: str, message: str) -> ArgumentError:
    return ArgumentError([Problem((field,), message)])
