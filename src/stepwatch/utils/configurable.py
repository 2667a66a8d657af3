"""Classes whose annotated fields are their configuration."""

import dataclasses
import functools
import inspect
import reprlib
import textwrap
from collections.abc import Callable
from inspect import Parameter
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
    """Makes each subclass a pydantic dataclass, whose annotated fields are its arguments.

    Names that start with `_` are state, not arguments. The docstring under a field describes it in
    `help()`, in `stepwatch list`, in the JSON Schema and in the reference pages.
    """

    # The name of a dict field that collects the keyword arguments which match no other field.
    extra_arguments_field: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__signature__ = None  # type: ignore[attr-defined]  # Hide the parent's signature.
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
        _document(cls)

    def config_arguments(self) -> dict[str, Any]:
        """Return the arguments that build this object again. They are recorded in `run.json`.

        Override this if your own `__init__` does not store its arguments under their names.
        """
        cls, attributes = type(self), vars(self)
        has_own_init = not hasattr(cls.__init__, "checks_fields")
        names = inspect.signature(cls.__init__).parameters if has_own_init else fields_of(cls)
        return {name: attributes[name] for name in names if name in attributes}


class _Abridged(dict[str, Any]):
    def __repr__(self) -> str:
        return "{...}"


@dataclasses.dataclass(frozen=True, repr=False)
class _LazyDefault:
    """Defining a class must not run its default factories, so only printing the signature does."""

    field: FieldInfo

    def __repr__(self) -> str:
        return repr(default_of(self.field))


def _document(cls: type[Configurable]) -> None:
    """Give `help()` plain defaults and each field's description, in place of pydantic's objects."""
    parameters, entries = [], []
    for name, field in _in_call_order(cls).items():
        kind = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        default = _LazyDefault(field) if field.default_factory else field.default
        default = Parameter.empty if field.is_required() else default
        parameters.append(Parameter(name, kind, default=default))
        for base in cls.__mro__[1:]:  # pydantic drops the docstrings of inherited fields.
            if field.description is None and name in fields_of(base):
                field.description = fields_of(base)[name].description
        if field.description:
            entry = f"{name}: {' '.join(field.description.split())}"
            entries.append(
                textwrap.fill(entry, 88, initial_indent=" " * 4, subsequent_indent=" " * 8)
            )
    itself = Parameter("self", Parameter.POSITIONAL_ONLY)
    # pydantic allows a required field after one with a default, which a function may not have.
    signature = functools.partial(inspect.Signature, __validate_parameters__=False)
    cls.__signature__ = signature(parameters)  # type: ignore[attr-defined]
    cls.__init__.__signature__ = signature([itself, *parameters])  # type: ignore[attr-defined]
    if entries:
        text = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Args:", *entries])
        cls.__doc__ = text if cls.__doc__ else f"{cls.__name__}.{text}"
    for name in ("__annotations__", "__dataclass_fields__", "__pydantic_fields__"):
        setattr(cls, name, _Abridged(getattr(cls, name)))


def _in_call_order(cls: type) -> dict[str, FieldInfo]:
    return dict(sorted(fields_of(cls).items(), key=lambda item: bool(item[1].kw_only)))


def default_of(field: FieldInfo) -> Any:
    if field.default_factory_takes_validated_data:
        return ...  # It depends on the other arguments.
    return field.get_default(call_default_factory=True)


def description_of(cls: type) -> str:
    """The class's docstring without its list of arguments."""
    return (inspect.getdoc(cls) or "").partition("\n\nArgs:\n")[0]


def fields_of(cls: type) -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = getattr(cls, "__pydantic_fields__", {})
    return {name: field for name, field in fields.items() if field.init is not False}


def arguments_of(configured: Configurable) -> dict[str, Any]:
    """The arguments that build `configured` again, as JSON values."""
    return {name: _as_json(value) for name, value in configured.config_arguments().items()}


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
        if home := cls.extra_arguments_field:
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
    names = list(_in_call_order(cls))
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
