"""Monkey patches on third-party objects, which are undone at the end of the run."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stepwatch.utils.errors import UnsupportedError

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []
        self._others: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Make `owner.name(...)` call `around(original, ...)`."""
        original = getattr(owner, name, None)
        if original is None:
            raise UnsupportedError(
                f"stepwatch needs {type(owner).__name__}.{name}, which this version of "
                f"{type(owner).__module__.partition('.')[0]} does not have"
            )
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT)))
        wrapper = functools.partial(around, original)
        # Callers that inspect the method should find the original's signature.
        wrapper.__wrapped__ = original  # type: ignore[attr-defined]
        setattr(owner, name, wrapper)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def set_item(self, mapping: dict[str, Any], key: str, value: Any) -> None:
        """Replace an entry, as in the `vars` of an object that refuses assignments."""
        self._undo.append((mapping, key, mapping[key]))
        mapping[key] = value

    def add_undo(self, undo: Callable[[], object]) -> None:
        """Have something else taken out together with these patches."""
        self._others.append(undo)

    def undo(self) -> None:
        while self._others:
            self._others.pop()()
        while self._undo:
            owner, name, before = self._undo.pop()
            if before is _ABSENT:
                vars(owner).pop(name, None)
            elif type(owner) is dict:
                owner[name] = before
            else:
                setattr(owner, name, before)


class Transient:
    """Wraps a module hook so that it is dropped when the model is copied or pickled.

    The copy gets a hook that does nothing and references nothing.
    """

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return None if self._hook is None else self._hook(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()


def hide_transients(hooks: dict[int, Any]) -> Callable[[], object]:
    """Make copies and pickles of a module's table of hooks lack its `Transient` ones.

    A copy could not be scripted with them, and a pickle would need stepwatch. Returns the undo.
    """

    def reduce(protocol: int) -> tuple[Any, ...]:
        kept = [item for item in hooks.items() if not isinstance(item[1], Transient)]
        return OrderedDict, (), None, None, iter(kept)

    def undo() -> None:
        if not any(isinstance(hook, Transient) for hook in hooks.values()):
            vars(hooks).pop("__reduce_ex__", None)

    vars(hooks)["__reduce_ex__"] = reduce
    return undo


@contextmanager
def without_transients(tables: Iterable[dict[int, Any]]) -> Iterator[None]:
    """Take the `Transient` hooks out of modules' tables of hooks for a while."""
    complete = [(table, dict(table)) for table in tables if table]
    for table, hooks in complete:
        for key in [key for key, hook in hooks.items() if isinstance(hook, Transient)]:
            del table[key]
    try:
        yield
    finally:
        for table, hooks in complete:
            table.clear()
            table.update(hooks)
