"""Classes whose annotated fields are their configuration."""

import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, dataclass_transform

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from stepwatch.utils.errors import ArgumentError, Problem, unknown
from stepwatch.utils.imports import import_object, import_path
from stepwatch.utils.secrets import without_url_paths

_RULES = pydantic.ConfigDict(
    extra="forbid",
    arbitrary_types_allowed=True,
    validate_default=True,
    use_attribute_docstrings=True,
)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {value}")
    return value


def _resolve_function(value: Any) -> Any:
    return import_object(value) if isinstance(value, str) else value


WHOLE = pydantic.BeforeValidator(_refuse_bool)
Count = Annotated[int, pydantic.Field(gt=0), WHOLE]
Positive = Annotated[
    float, pydantic.Field(gt=0, allow_inf_nan=False), pydantic.BeforeValidator(_refuse_bool)
]
UserPath = Annotated[Path, pydantic.AfterValidator(Path.expanduser)]
Function = Annotated[
    Callable[..., Any],
    pydantic.BeforeValidator(_resolve_function),
    pydantic.WithJsonSchema({"type": "string", "title": "module:function"}),
]


@dataclass_transform(eq_default=False)
class Configurable:
    """Makes each subclass a pydantic dataclass. Names that start with `_` are state, not fields."""

    _gathers_in: ClassVar[str | None] = None
    """The field, a dict, that takes the keyword arguments which are no field."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__signature__ = None  # type: ignore[attr-defined]  # Not that of the parent's fields.
            return
        parent_init = cls.__init__
        if parent_init is not object.__init__ and not hasattr(parent_init, "checks_fields"):
            return
        annotations = inspect.get_annotations(cls)
        cls.__annotations__ = {
            name: hint for name, hint in annotations.items() if not name.startswith("_")
        }
        pydantic.dataclasses.dataclass(cls, eq=False, config=_RULES)
        cls.__init__ = _with_plain_errors(cls)  # type: ignore[method-assign]


def fields_of(cls: type) -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = getattr(cls, "__pydantic_fields__", {})
    return {name: field for name, field in fields.items() if field.init is not False}


def arguments_of(configured: Configurable) -> dict[str, Any]:
    """The arguments that build `configured` again, as JSON values."""
    cls, attributes = type(configured), vars(configured)
    has_own_init = not hasattr(cls.__init__, "checks_fields")
    names = inspect.signature(cls.__init__).parameters if has_own_init else fields_of(cls)
    # A constructor whose arguments do not become attributes of the same name keeps them apart.
    attributes = attributes.get("_given", attributes)
    return {name: _as_json(attributes[name]) for name in names if name in attributes}


def _as_json(value: Any) -> Any:
    def fallback(item: Any) -> Any:
        return item.spec() if hasattr(item, "spec") else import_path(item)

    # Serialising an iterator would consume it, and a dataclass may hold anything.
    if hasattr(value, "__next__") or (dataclasses.is_dataclass(value) and callable(value)):
        return import_path(value)
    try:
        return to_jsonable_python(value, fallback=fallback, inf_nan_mode="strings")
    except ValueError:
        return import_path(value)


def _with_plain_errors(cls: type[Configurable]) -> Callable[..., None]:
    validate = cls.__init__

    @functools.wraps(validate)
    def init(self: Configurable, /, *args: Any, **kwargs: Any) -> None:
        if home := cls._gathers_in:
            others = {key: kwargs.pop(key) for key in list(kwargs) if key not in fields_of(cls)}
            if others:
                kwargs[home] = {**(kwargs.get(home) or {}), **others}
        try:
            validate(self, *args, **kwargs)
        except pydantic.ValidationError as error:
            raise ArgumentError(_problems(cls, error), cls.__name__) from None

    init.checks_fields = True  # type: ignore[attr-defined]
    return init


def _problems(cls: type, error: pydantic.ValidationError) -> list[Problem]:
    names = sorted(fields_of(cls), key=lambda name: bool(fields_of(cls)[name].kw_only))
    problems = []
    for fault in error.errors():
        path = fault["loc"][:1]
        if path and isinstance(path[0], int) and path[0] < len(names):
            path = (names[path[0]],)
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, ArgumentError):
            problems += [problem.under(*path) for problem in cause.problems]
        elif cause is not None:
            problems.append(Problem(path, str(cause)))
        elif fault["type"] == "unexpected_keyword_argument":
            problems.append(Problem(path, unknown("argument", path[0], names)))
        elif fault["type"] == "missing":
            problems.append(Problem(path, "this argument is required"))
        else:
            message = fault["msg"].removeprefix("Input ")
            given = fault["input"]
            shown = reprlib.repr(without_url_paths(given) if isinstance(given, str) else given)
            problems.append(Problem(path, f"{message}, got {shown}"))
    return problems
