"""Translates llm-compressor's recipe layout: `<x>_stage`, `<y>_modifiers`, class name, fields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepwatch.utils.building import Entry, as_arguments, build_each, entries_of
from stepwatch.utils.errors import ArgumentError, KeyPath, Problem, unknown

Fields = dict[str, Any]

_METADATA_KEYS = ("version", "metadata", "run_type")
# Bookkeeping fields, and options with no effect: magnitude masks always stay on and are saved.
_IGNORED = ("index", "group", "leave_enabled", "save_masks", "offload_layer_output")
_IGNORED_IN_GROUPS = ("format", "observer", "observer_kwargs", "dynamic", "symmetric")
_GROUP_KEYS = (
    "targets",
    "weights",
    "input_activations",
    "num_bits",
    "type",
    "strategy",
    "group_size",
)
_UNSET = (None, -1)


def matches_layout(content: Any) -> bool:
    keys = map(str, content) if isinstance(content, Mapping) else ()
    return any(key.endswith(("_stage", "_modifiers")) for key in keys)


def entries(content: Mapping[Any, Any], stage: str | None, problems: list[Problem]) -> list[Entry]:
    """Return the modifiers of one stage, with their fields translated to stepwatch's."""
    stages = {str(key).removesuffix("_stage"): key for key in content if _ends_with(key, "_stage")}
    wanted = None if stage is None else stage.removesuffix("_stage")
    if wanted is None and len(stages) > 1:
        problems.append(Problem((), f"choose one of the stages {', '.join(stages)} with stage="))
        return []
    if wanted is not None and wanted not in stages:
        problems.append(Problem((), unknown("stage", wanted, stages)))
        return []
    found = list(_modifiers(content, (), problems, "_stage"))
    if stages:
        key = stages[wanted or next(iter(stages))]
        found += _modifiers(content[key], (key,), problems)
    return [
        Entry(entry.path, entry.name, fields)
        for entry in found
        for translations in build_each([entry], _translate, problems)
        for fields in translations
    ]


def _ends_with(key: object, *endings: str) -> bool:
    return str(key).endswith(endings)


def _modifiers(stage: Any, path: KeyPath, problems: list[Problem], *also: str) -> Iterator[Entry]:
    if not isinstance(stage, Mapping):
        problems.append(Problem(path, f"expected '<group>_modifiers:', got {stage!r}"))
        return
    for key, group in stage.items():
        if _ends_with(key, "_modifiers"):
            yield from entries_of(group, (*path, key), "modifier", problems)
        elif key not in _METADATA_KEYS and not _ends_with(key, *also):
            problems.append(Problem((*path, str(key)), "expected '<group>_modifiers:' here"))


def _translate(name: Any, arguments: Any) -> list[Fields]:
    fields = {key: each for key, each in as_arguments(arguments).items() if key not in _IGNORED}
    for key in ("start", "end", "update"):
        time = _in_epochs(fields.pop(key, None))
        if time not in (None, "-1ep") and not (key == "update" and time == "0ep"):
            fields[key] = time
    return _TRANSLATIONS.get(name, lambda same: [same])(fields)


def _in_epochs(time: Any) -> Any:
    """Turn a bare number, quoted or not, into epochs. stepwatch would read it as steps."""
    try:
        return f"{float(str(time)):.15g}ep"
    except ValueError:
        return time


def _take(fields: Fields, key: str, *supported: Any, under: KeyPath = ()) -> Any:
    """Remove and return an optional field. Raise if its value is not one of `supported`."""
    value = fields.pop(key, None)
    if value is not None and value not in supported:
        choices = " or ".join(map(repr, supported)) or "nothing"
        raise ArgumentError(
            [Problem((*under, key), f"stepwatch takes {choices} here, not {value!r}")]
        )
    return value


def _pruning(fields: Fields) -> list[Fields]:
    arguments = as_arguments(fields.get("scheduler_args"))
    if isinstance(steps := arguments.get("steps"), list):
        arguments["steps"] = [
            [_in_epochs(pair[0]), *pair[1:]] if isinstance(pair, list) and pair else pair
            for pair in steps
        ]
    return [{**fields, "scheduler_args": arguments}]


def _distillation(fields: Fields) -> list[Fields]:
    _take(fields, "projection")
    _take(fields, "projection_args", {})
    transforms = ["identity", ["identity"], []]
    if fields.setdefault("comparison", "kl_divergence") == "kl_divergence":
        transforms += ["softmax", "log_softmax", ["softmax"], ["log_softmax"]]  # KL includes them.
    _take(fields, "transforms", *transforms)
    for key in ("transforms_args", "comparison_args"):
        fields |= as_arguments(fields.pop(key, None))
    renamed = {"l2_distance": "mse", "square_head": "normalized_mse", "cosine_similarity": "cosine"}
    return [{**fields, "comparison": renamed.get(fields["comparison"], fields["comparison"])}]


def _quantization(fields: Fields) -> list[Fields]:
    """Return the fields of one `QuantizationModifier` for each scheme."""
    _take(fields, "kv_cache_scheme")
    if not fields.get("targets"):
        fields.pop("targets", None)
    groups, scheme = as_arguments(fields.pop("config_groups", None)), fields.get("scheme")
    if groups and scheme:
        raise ArgumentError([Problem(("scheme",), "give scheme or config_groups, not both")])
    if isinstance(scheme, Mapping):
        return [{**fields, "scheme": name, "targets": targets} for name, targets in scheme.items()]
    return [fields | _group(name, as_arguments(each)) for name, each in groups.items()] or [fields]


def _group(name: str, group: Fields) -> Fields:
    path = ("config_groups", name)
    _take(group, "output_activations", under=path)
    weights = as_arguments(group.pop("weights", None))
    activations = as_arguments(group.pop("input_activations", None))
    targets, has_activations = group.pop("targets", None), bool(activations)
    _reject_unknown_keys(group, path)
    if not weights:
        raise ArgumentError([Problem(path, "expected 'weights:' with its num_bits")])
    under = (*path, "weights")
    _take(weights, "type", "int", under=under)
    _take(weights, "symmetric", True, under=under)
    _take(weights, "actorder", False, under=under)
    is_grouped = _take(weights, "strategy", "channel", "group", under=under) == "group"
    size, bits = weights.pop("group_size", None), weights.pop("num_bits", 8)
    if is_grouped and size in _UNSET:
        raise ArgumentError([Problem(under, "the strategy 'group' needs a group_size")])
    _reject_unknown_keys(weights, under)
    if activations:
        under = (*path, "input_activations")
        _take(activations, "type", "int", under=under)
        _take(activations, "num_bits", 8, under=under)
        _take(activations, "strategy", "token", under=under)
        _take({"dynamic": False, **activations}, "dynamic", True, under=under)
        _reject_unknown_keys(activations, under)
    return {
        "scheme": f"W{bits}A{8 if has_activations else 16}",
        "group_size": "channel" if size in _UNSET else size,
        **({"targets": targets} if targets else {}),
    }


def _reject_unknown_keys(fields: Fields, under: KeyPath) -> None:
    for key, value in fields.items():
        if value is not None and key not in _IGNORED_IN_GROUPS:
            raise ArgumentError([Problem((*under, key), unknown("key", key, _GROUP_KEYS))])


_TRANSLATIONS: dict[str, Callable[[Fields], list[Fields]]] = {
    "MagnitudePruningModifier": _pruning,
    "OutputDistillationModifier": _distillation,
    "QuantizationModifier": _quantization,
}
