"""Optimizers that evaluate the loss themselves, through a closure, as LBFGS and SAM do."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class _Skipped(BaseException):
    """Leaves the optimizer's `step`, which has not changed a weight yet."""


def required_arguments(stepped: Any) -> list[str]:
    """Return the arguments that the `step` method of an optimizer or a scheduler needs."""
    return [
        parameter.name
        for parameter in inspect.signature(stepped.step).parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.name != "self"
    ]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """SAM and Lookahead hold the optimizer that does the work."""
    return [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]


def evaluates_again(optimizer: Optimizer) -> bool:
    return bool(required_arguments(optimizer)) or has_halves(optimizer)


def has_halves(optimizer: Optimizer) -> bool:
    """The usual SAM also lets the loop make the second evaluation, between two calls."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def calls_closure_first(optimizer: Optimizer) -> bool:
    """torch's own do. SAM first moves the weights, by the gradients that it is given."""
    return type(optimizer).__module__.startswith("torch.")


def step_if(
    step: Callable[[Callable[[], Any]], Any],
    closure: Callable[[], Any],
    applies: Callable[[], bool],
) -> Any:
    """Call `step(closure)`, and end it after the first evaluation unless `applies()`."""
    results: list[Any] = []

    def evaluate() -> Any:
        loss = closure()
        if not results:
            results.append(loss)
            if not applies():
                raise _Skipped
        return loss

    try:
        return step(evaluate)
    except _Skipped:
        return results[0]
