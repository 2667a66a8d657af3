"""Builds modifiers from a recipe. No expression in a recipe is ever evaluated."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepwatch.compression import llm_compressor
from stepwatch.compression.distillation.modifier import OutputDistillationModifier
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.pruning.constant import ConstantPruningModifier
from stepwatch.compression.pruning.magnitude import MagnitudePruningModifier
from stepwatch.compression.quantization.modifier import QuantizationModifier
from stepwatch.compression.timeline import parse_time
from stepwatch.utils.building import Entry, build_each, construct, entries_of, one_error
from stepwatch.utils.configurable import arguments_of
from stepwatch.utils.errors import ArgumentError, ConfigError, Problem, unknown
from stepwatch.utils.imports import import_object, import_path, is_import_path

MODIFIERS: dict[str, type[Modifier]] = {
    "magnitude_pruning_modifier": MagnitudePruningModifier,
    "constant_pruning_modifier": ConstantPruningModifier,
    "quantization_modifier": QuantizationModifier,
    "output_distillation_modifier": OutputDistillationModifier,
}
_BY_CLASS_NAME = {cls.__name__: cls for cls in MODIFIERS.values()}


class Recipe:
    def __init__(self, modifiers: list[Modifier]) -> None:
        self.modifiers = modifiers

    def spec(self) -> list[dict[str, Any]]:
        """Return the recipe as plain data, as `run.json` records it."""
        names = {cls: name for name, cls in MODIFIERS.items()}
        return [
            {names.get(type(each), import_path(each)): arguments_of(each)}
            for each in self.modifiers
        ]


def load_recipe(source: Any, stage: str | None) -> Recipe:
    """Build all modifiers, or raise one error that lists every problem."""
    if isinstance(source, Recipe):
        return source
    document = None
    if isinstance(source, str | os.PathLike):
        from stepwatch.utils.yaml import parse_document, read_document

        if isinstance(source, str) and ("\n" in source or source.lstrip()[:1] in ("[", "{")):
            document = parse_document(source, Path("<text>"))
        else:
            document = read_document(Path(source).expanduser(), "recipe")
    problems: list[Problem] = []
    entries = _entries(document.content if document else source, stage, problems)
    modifiers = build_each(entries, _build, problems)
    if not (modifiers or problems):
        problems.append(Problem((), "the recipe has no modifier"))
    if problems:
        raise one_error(problems, document.locate) if document else ArgumentError(problems)
    return Recipe(list({id(each): each for each in modifiers}.values()))


def _entries(content: Any, stage: str | None, problems: list[Problem]) -> Iterable[Entry]:
    if llm_compressor.matches_layout(content):
        return llm_compressor.entries(content, stage, problems)
    if stage is not None:
        problems.append(Problem((), f"stage={stage!r} was given, but the recipe has no stages"))
    if isinstance(content, Mapping) and list(content) == ["modifiers"]:
        return entries_of(
            content["modifiers"] or [], ("modifiers",), "modifier", problems, Modifier
        )
    content = [content] if isinstance(content, Modifier) else content or []
    return entries_of(content, (), "modifier", problems, Modifier)


def _build(name: Any, arguments: Any) -> Modifier:
    modifier: Modifier = name if isinstance(name, Modifier) else construct(_find(name), arguments)
    _check_times(modifier)
    return modifier


def _find(name: Any) -> type[Modifier]:
    found = import_object(name) if is_import_path(name) else (MODIFIERS | _BY_CLASS_NAME).get(name)
    if found is None and str(name)[:1].isupper():
        raise ConfigError(f"stepwatch has no {name}. It has {', '.join(_BY_CLASS_NAME)}")
    if found is None:
        raise ConfigError(unknown("modifier", name, MODIFIERS))
    if not (isinstance(found, type) and issubclass(found, Modifier)):
        raise ConfigError(f"{name} is not a subclass of stepwatch.Modifier")
    return found


def _check_times(modifier: Modifier) -> None:
    if modifier.update == 0:
        raise ArgumentError([Problem(("update",), "must be above zero")])
    start = parse_time(modifier.start)
    end = start if modifier.end is None else parse_time(modifier.end)
    if (start.unit == end.unit or not end.amount) and end.amount < start.amount:
        raise ArgumentError([Problem(("end",), f"must not be before start ({modifier.start})")])
