"""`MagnitudePruningModifier`, and the curves along which its sparsity rises."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic

from stepwatch.api.clock import Clock
from stepwatch.api.run import Run
from stepwatch.compression.pruning.base import Pruning
from stepwatch.compression.pruning.structure import parse_structure
from stepwatch.compression.timeline import Time, has_reached, parse_time
from stepwatch.utils.configurable import WHOLE, Configurable, Positive
from stepwatch.utils.errors import ArgumentError, ConfigError, Problem, unknown

_JUMP = 0.05
"""Pruning this share of the remaining weights may move the loss, so the guards are notified."""
Sparsity = Annotated[float, pydantic.Field(ge=0, le=1), WHOLE]


class Curve(Configurable):
    def sparsity(self, first: float, last: float, progress: float, clock: Clock) -> float:
        return last if progress == 1 else first + (last - first) * self.share(progress)

    def share(self, progress: float) -> float:
        return progress


class Cubic(Curve):
    def share(self, progress: float) -> float:
        return 1 - (1 - progress) ** 3


class Polynomial(Curve):
    exponent: Positive = 2

    def share(self, progress: float) -> float:
        return float(progress**self.exponent)


class PolynomialDecay(Polynomial):
    def share(self, progress: float) -> float:
        return 1 - super().share(1 - progress)


class MultiStep(Curve):
    steps: Annotated[list[tuple[Time, Sparsity]], pydantic.Field(min_length=1)]

    def sparsity(self, first: float, last: float, progress: float, clock: Clock) -> float:
        reached = (level for time, level in self.steps if has_reached(clock, parse_time(time)))
        return [first, *reached][-1]


_CURVES: dict[str, type[Curve]] = {
    "linear": Curve,
    "cubic": Cubic,
    "polynomial": Polynomial,
    "polynomial_decay": PolynomialDecay,
    "multi_step": MultiStep,
}


def _check_curve(name: str) -> str:
    if name.startswith("calc("):
        raise ConfigError("recipe text is never evaluated; use multi_step, or your own modifier")
    if name not in _CURVES:
        raise ConfigError(unknown("scheduler", name, _CURVES))
    return name


def _make_curve(name: str, arguments: dict[str, Any]) -> Curve:
    try:
        return _CURVES[name](**arguments)
    except ArgumentError as error:
        problems: list[Problem] = [each.under("scheduler_args") for each in error.problems]
        raise ArgumentError(problems) from None


def _check_structure(text: str) -> str:
    parse_structure(text)
    return text


class MagnitudePruningModifier(Pruning):
    """Gradually prunes the weights of smallest magnitude, and keeps them at zero after `end`.

    `end` is required, except with `multi_step` or if the two sparsities are equal. To prune in one
    shot, set `end` equal to `start`.
    """

    stays_on = True

    final_sparsity: Sparsity | None = None
    """The share of weights that are pruned at `end`, from 0 to 1. It is required, unless an N:M
    `mask_structure` or the last of the `multi_step` steps implies it."""
    init_sparsity: Sparsity = 0.0
    """The share of weights that are pruned at `start`, from 0 to 1."""
    update_scheduler: Annotated[str, pydantic.AfterValidator(_check_curve)] = "cubic"
    """The curve from the initial to the final sparsity: `linear`, `cubic`, `polynomial`,
    `polynomial_decay` or `multi_step`."""
    scheduler_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The curve's arguments, as a mapping. The two polynomial curves take `exponent`, which is 2 by
    default. `multi_step` takes `steps`, a list of pairs of a time and a sparsity."""
    mask_structure: Annotated[str, pydantic.AfterValidator(_check_structure)] = "unstructured"
    """The pattern to prune in: `unstructured` (single weights), N:M such as `2:4` (keeps 2 of every
    4 inputs), `channel` (whole outputs), `filter` (whole inputs) or `block_<rows>,<columns>`."""
    apply_globally: bool = False
    """If true, rank the weights of all targets together, so that layers end with different
    sparsities. If false, prune each weight tensor to the same sparsity."""

    def __post_init__(self) -> None:
        self._curve = _make_curve(self.update_scheduler, self.scheduler_args)
        self._structure = parse_structure(self.mask_structure)
        self._steps = self._curve.steps if isinstance(self._curve, MultiStep) else []
        most = self._structure.max_sparsity
        implied = self._steps[-1][1] if self._steps else most if most < 1 else None
        final = implied if self.final_sparsity is None else self.final_sparsity
        if final is None:
            raise _invalid("final_sparsity", "this argument is required")
        if implied is not None and not math.isclose(final, implied, abs_tol=0.01):
            raise _invalid("final_sparsity", f"the other arguments imply {implied:g}, not {final}")
        self._final = final if implied is None else implied
        if max(self.init_sparsity, *(level for _, level in self._steps), 0) > most:
            raise _invalid("mask_structure", f"this structure allows at most {most:g} sparsity")
        if self.end is None and not self._steps and self.init_sparsity != self._final:
            raise _invalid("end", "this argument is required. To prune at once, set it to start")
        for earlier, later in itertools.pairwise(parse_time(time) for time, _ in self._steps):
            if (earlier.unit == later.unit or not later.amount) and later.amount <= earlier.amount:
                raise _invalid("scheduler_args", "the times in steps must be in increasing order")

    def on_initialize(self, run: Run) -> None:
        super().on_initialize(run)
        self._masks.check_fits(self._structure)
        self._sparsity = self._announced = 0.0

    def on_start(self, run: Run) -> None:
        if self._sparsity:  # Force new masks: an edited recipe may keep the same sparsity.
            self._sparsity = -1.0

    def on_update(self, run: Run, progress: float) -> None:
        self._prune(run, self._curve.sparsity(self.init_sparsity, self._final, progress, run.clock))

    def on_finalize(self, run: Run) -> None:
        super().on_finalize(run)
        if self._steps and self._sparsity != self._final:
            run.warn(f"the run ended at sparsity {self._sparsity:g}, before multi_step finished")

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

    def _on_mask_mismatch(self, run: Run, name: str) -> None:
        super()._on_mask_mismatch(run, name)
        self._masks.prune_smallest(self._sparsity, self._structure, globally=self.apply_globally)


def _invalid(field: str, message: str) -> ArgumentError:
    return ArgumentError([Problem((field,), message)])
