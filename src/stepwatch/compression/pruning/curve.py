"""How sparsity rises between a modifier's start and its end."""

from typing import Annotated, Any

import pydantic

from stepwatch.api.clock import Clock
from stepwatch.compression.timeline import Time, has_reached, parse_time
from stepwatch.utils.configurable import WHOLE, Configurable, Positive
from stepwatch.utils.errors import ArgumentError, ConfigError, Problem, unknown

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


def check_name(name: str) -> str:
    if name.startswith("calc("):
        raise ConfigError("recipe text is never evaluated; use multi_step, or your own modifier")
    if name not in _CURVES:
        raise ConfigError(unknown("scheduler", name, _CURVES))
    return name


def make_curve(name: str, arguments: dict[str, Any]) -> Curve:
    try:
        return _CURVES[name](**arguments)
    except ArgumentError as error:
        faults: list[Problem] = [each.under("scheduler_args") for each in error.problems]
        raise ArgumentError(faults) from None
