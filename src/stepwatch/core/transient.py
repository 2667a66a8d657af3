"""Hooks that belong to one run, and not to the model that they are on."""

from collections.abc import Callable
from typing import Any


class Transient:
    """A copy or a pickle of the model gets a hook that does nothing, and holds on to nothing."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return None if self._hook is None else self._hook(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()
