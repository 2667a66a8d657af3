"""Finds the modules and weights that a recipe names."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import pydantic

from stepwatch.api.inspection import Layers
from stepwatch.api.run import Run
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.imports import import_path

PRUNABLE = "__ALL_PRUNABLE__"
_LAYER_CLASSES = ("Linear", "Conv1d", "Conv2d", "Conv3d", "Conv1D", "MultiheadAttention")
_KEYWORDS = {"__ALL__": ("Module",), PRUNABLE: _LAYER_CLASSES, "__ALL_QUANTIZABLE__": ("Linear",)}


def as_target(value: object) -> str:
    """A class becomes its import path, so that a recipe stays plain data."""
    if isinstance(value, type):
        return import_path(value)
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ConfigError(f"a target is a name, a class or 're:<pattern>', got {value!r}")
    target = str(value)
    if target.startswith("re:"):
        try:
            re.compile(target[3:])
        except re.error as error:
            raise ConfigError(f"{target!r} is not a regular expression ({error})") from None
    return target


def _as_targets(value: object) -> list[str]:
    return [as_target(each) for each in (value if isinstance(value, list | tuple) else [value])]


if TYPE_CHECKING:
    Targets: TypeAlias = Any
else:
    Targets = Annotated[
        Any,
        pydantic.PlainValidator(_as_targets),
        pydantic.WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
    ]


def layers_of(run: Run) -> Layers:
    assert run.host.layers is not None
    return run.host.layers


def class_names(module: object) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def matches(target: str, name: str, module: object = None) -> bool:
    if target.startswith("re:"):
        return re.match(target[3:], name) is not None
    if target == name:
        return True
    wanted = _KEYWORDS.get(target, (target,))
    classes = () if module is None else type(module).__mro__
    return any(cls.__name__ in wanted or import_path(cls) == target for cls in classes)


def find_modules(
    modules: dict[str, Any],
    targets: Sequence[str],
    ignore: Sequence[str],
    *,
    accepts: Callable[[Any], bool],
    what: str,
) -> dict[str, Any]:
    """Return the modules that pass `accepts`, among the targets and all of their submodules."""

    def found_by(target: str, among: Iterable[str]) -> set[str]:
        inside = _inside(modules, target)
        return {name for name in among if name in inside}

    def chosen_by(target: str) -> set[str]:
        return _without_adapters(found_by(target, usable), target)

    usable = [name for name, module in modules.items() if accepts(module)]
    chosen = _choose(modules, targets, chosen_by, what, usable)
    ignored = _choose(modules, ignore, lambda target: found_by(target, modules), "module", modules)
    return _remaining(modules, chosen, ignored, what)


def find_weights(
    modules: dict[str, Any], targets: Sequence[str], ignore: Sequence[str]
) -> dict[str, Any]:
    """Return the targets' parameters of two or more dimensions, and any that are named in full."""
    weights, owners = {}, {}
    for owner, module in modules.items():
        for key, parameter in module._parameters.items():
            if parameter is not None:
                name = f"{owner}.{key}" if owner else key
                weights[name], owners[name] = parameter, owner
    if lazy := [name for name, each in weights.items() if "Uninitialized" in type(each).__name__]:
        raise ConfigError(f"{lazy[0]} has no shape yet. Call the model once before training.")
    matrices = [name for name, each in weights.items() if each.dim() > 1]

    def found_by(target: str, among: Iterable[str]) -> set[str]:
        inside = _inside(modules, target)
        found = {name for name in among if owners[name] in inside or matches(target, name)}
        return found | ({target} & weights.keys())

    def chosen_by(target: str) -> set[str]:
        return _without_adapters(found_by(target, matrices), target)

    what = "weight matrix"
    chosen = _choose(modules, targets, chosen_by, what, matrices)
    ignored = _choose(modules, ignore, lambda target: found_by(target, weights), "weight", weights)
    return _remaining(weights, chosen, ignored, what)


def no_match(target: str, what: str, names: Iterable[str], modules: dict[str, Any]) -> ConfigError:
    known = {*names, *(type(each).__name__ for each in modules.values())} - {target, ""}
    near = difflib.get_close_matches(target.removeprefix("re:"), sorted(known), n=5, cutoff=0)
    hint = " A pattern must match from the start of a name." * target.startswith("re:")
    return ConfigError(f"{target!r} matches no {what}.{hint} Nearest: {', '.join(near)}")


def _without_adapters(names: set[str], target: str) -> set[str]:
    """Drop LoRA matrices unless the target says "lora": they start at zero and are saved apart."""
    return names if "lora" in target.lower() else {each for each in names if "lora_" not in each}


def _inside(modules: dict[str, Any], target: str) -> set[str]:
    inside: set[str] = set()
    for name, module in modules.items():  # Parents come first.
        if (name and name.rpartition(".")[0] in inside) or matches(target, name, module):
            inside.add(name)
    return inside


def _choose(
    modules: dict[str, Any],
    targets: Sequence[str],
    found_by: Callable[[str], set[str]],
    what: str,
    candidates: Iterable[str],
) -> set[str]:
    chosen: set[str] = set()
    for target in targets:
        if not (found := found_by(target)):
            raise no_match(target, what, candidates, modules)
        chosen |= found
    return chosen


def _remaining(
    named: dict[str, Any], chosen: set[str], ignored: set[str], what: str
) -> dict[str, Any]:
    """Remove the ignored names. A tied object is listed by its first name, and ignored by any."""
    wanted = {id(named[name]) for name in chosen} - {id(named[name]) for name in ignored}
    if not chosen:
        raise ConfigError("targets is empty; name at least one module or weight")
    if not wanted:
        raise ConfigError(f"ignore excludes every {what} that targets selects")
    first_names = {id(each): name for name, each in reversed(named.items()) if id(each) in wanted}
    return {name: each for name, each in named.items() if first_names.get(id(each)) == name}
