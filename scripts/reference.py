"""Writes the reference pages from the docstrings and field descriptions: `make docs`."""

import inspect
import json
import re
import textwrap
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, get_args

import typer

import stepwatch as sw
from stepwatch.api import (
    arrays,
    artifacts,
    checkpoints,
    clock,
    device,
    health,
    host,
    inspection,
    optimization,
    probe,
    ranks,
    reruns,
    samples,
    update,
)
from stepwatch.cli import app
from stepwatch.compression.recipe import MODIFIERS
from stepwatch.config.registry import CALLBACKS, SINKS
from stepwatch.utils.configurable import Configurable, default_of, description_of, fields_of

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Generated from the source by `make docs`. Do not edit. -->"
COMPAT = ("composer", "fkat", "llmcompressor", "mindformers", "neuralops")
BASES = (sw.Callback, sw.Sink, sw.Modifier, sw.Schedule, Configurable)
YAML_NAMES = {cls: name for name, cls in (CALLBACKS.built_in | SINKS.built_in | MODIFIERS).items()}
# What a callback reaches through `Run`, and never has to import.
PARTS_OF_A_RUN = [
    clock.Clock,
    update.Update,
    update.Vitals,
    update.Turn,
    artifacts.Artifacts,
    health.Health,
]
CAPABILITIES = [
    host.Host,
    optimization.Statistic,
    ranks.Ranks,
    arrays.Arrays,
    device.Device,
    optimization.Statistics,
    optimization.LearningRates,
    checkpoints.Checkpoints,
    checkpoints.Snapshots,
    optimization.Precision,
    device.Flops,
    device.OwnTime,
    inspection.Inspector,
    inspection.ActivationProbe,
    inspection.Layers,
    probe.Probe,
    probe.Weight,
    probe.WeightSample,
    probe.Module,
    samples.Samples,
    samples.Rows,
    samples.Sample,
    reruns.Reruns,
    reruns.Attempt,
]
# The page, its title and its guide, for the exports of each module.
PAGES = {
    ("training", "observe, Watch and attach", "loop.md"): ("hosts", "config"),
    ("monitors", "Monitors", "monitors.md"): ("monitors",),
    ("guards", "Guards", "guards.md"): ("guards",),
    ("health", "Health checks", "health.md"): ("health",),
    ("checkpoints", "Checkpoints", "checkpoints.md"): ("checkpoint",),
    ("gpu", "GPU diagnostics", "gpu.md"): ("gpu",),
    ("compression", "Compression", "compression.md"): ("compression",),
    ("sinks", "Sinks", "sinks.md"): ("sinks",),
    ("schedules", "Schedules", "configuration.md"): ("api.schedules",),
    ("api", "The API for callbacks and sinks", "callbacks.md"): ("api",),
    ("run-folder", "Readers and errors", "run-folder.md"): (
        "run_folder",
        "verdict",
        "report",
        "utils",
    ),
}


def contents() -> dict[tuple[str, str, str], dict[str, Any]]:
    """The public classes and functions on each page, by the name under which they are listed."""
    left = {name: getattr(sw, name) for name in [*sw.__all__, "LightningCallback"]}
    del left["When"]  # A type alias, described with `Schedule`.
    pages = {}
    for page, modules in PAGES.items():
        prefixes = tuple(f"stepwatch.{module}" for module in modules)
        names = [name for name, each in left.items() if each.__module__.startswith(prefixes)]
        found = [left.pop(name) for name in names] + PARTS_OF_A_RUN * (page[0] == "api")
        pages[page] = {each.__name__: each for one in found for each in _with_nested(one)}
    assert not left, f"no page takes {list(left)}"
    pages["capabilities", "Trainer capabilities", "callbacks.md"] = {
        each.__name__: each for each in CAPABILITIES
    }
    modules = {name: import_module(f"stepwatch.compat.{name}") for name in COMPAT}
    pages["compat", "The predecessors' names", "migrating.md"] = {
        f"compat.{name}.{export}": getattr(module, export)
        for name, module in modules.items()
        for export in module.__all__
    }
    return pages


def _with_nested(value: Any) -> list[Any]:
    """A class, then the classes of settings that its arguments take as mappings."""
    hints = [field.annotation for field in fields_of(value).values()]
    nested = (each for hint in hints for each in (hint, *get_args(hint)) if fields_of(each))
    return [value, *(inner for each in nested for inner in _with_nested(each))]


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties that a class adds to the base of its kind."""
    bases = [base for base in BASES if issubclass(cls, base) and base is not cls]
    found: dict[str, Any] = {}
    for owner in cls.__mro__:
        is_exported_parent = owner is not cls and owner.__name__ in sw.__all__
        if is_exported_parent or not owner.__module__.startswith("stepwatch"):
            break
        for name, member in vars(owner).items():
            is_known = name.startswith("_") or any(hasattr(base, name) for base in bases)
            if not is_known and (inspect.isfunction(member) or isinstance(member, property)):
                found.setdefault(name, member)
    if cls is sw.LightningCallback:  # Its other methods are Lightning's hooks.
        return {"log_metrics": cls.log_metrics}
    if cls is clock.Clock:  # Its methods move it, which only the engine may do.
        return {name: each for name, each in found.items() if isinstance(each, property)}
    return found


def parameters(value: Any) -> list[inspect.Parameter]:
    """Empty for classes that users never construct."""
    is_given = value in (sw.Run, sw.Handle, sw.Observer, *PARTS_OF_A_RUN, *CAPABILITIES)
    if is_given or isinstance(value, property):
        return []
    if inspect.isclass(value) and {BaseException, Enum, Protocol} & set(value.__mro__):
        return []
    listed = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in listed if each.name != "self"]


def _call(name: str, value: Any) -> str:
    return re.sub(r" at 0x\w+", "", f"{name}{inspect.Signature(parameters(value))}")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _markdown(docstring: str) -> str:
    """Turn the sections of a Google-style docstring into tables and sentences."""

    def table(section: re.Match[str]) -> str:
        if section[1] in ("Returns", "Raises"):
            return f"**{section[1]}:** {' '.join(section[2].split())}\n"
        entries = re.findall(r"^    (\*{0,2}\w+):(.*(?:\n     .*)*)", section[2], re.M)
        rows = [f"| `{name}` | {_cell(text)} |" for name, text in entries]
        title = "Argument" if section[1] == "Args" else "Attribute"
        return "\n".join([f"| {title} | Meaning |", "|---|---|", *rows, ""])

    text = re.sub(
        r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", table, docstring, flags=re.M
    )
    return text.strip()


def _fields(cls: type) -> str:
    rows = []
    for name, field in fields_of(cls).items():
        if field.is_required():
            default = "required"
        else:
            value = default_of(field)
            default = f"`{type(value).__name__}()`" if fields_of(type(value)) else f"`{value!r}`"
            default = f"`{json.dumps(value.spec())}`" if hasattr(value, "spec") else default
        rows.append(f"| `{name}` | {_cell(default)} | {_cell(field.description or '')} |")
    return "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])


def _entry(name: str, value: Any) -> str:
    parts = [f"## {name}"]
    has_fields = fields_of(value) and hasattr(value.__init__, "checks_fields")
    if parameters(value) and not has_fields:
        call = textwrap.fill(_call(name, value), 100, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    parts.append(_markdown(description_of(value) if has_fields else inspect.getdoc(value) or ""))
    if value in YAML_NAMES:
        parts.append(f"Its name in YAML is `{YAML_NAMES[value]}`.")
    if has_fields:
        parts.append(_fields(value))
    for key, member in members(value).items() if inspect.isclass(value) else ():
        parts.append(f"### `{key if isinstance(member, property) else _call(key, member)}`")
        parts.append(_markdown(inspect.getdoc(getattr(value, key)) or ""))
    return "\n\n".join(parts)


def _commands() -> list[str]:
    entries = []
    for name, command in typer.main.get_command(app).commands.items():
        rows = []
        for each in command.params:
            is_option = each.opts[0].startswith("-")
            flags = ", ".join(each.opts + each.secondary_opts) if is_option else each.name.upper()
            shown = "" if each.default is None else f"`{each.default}`"
            default = "required" if each.required else shown
            rows.append(f"| `{flags}` | {default} | {_cell(each.help or '')} |")
        table = ["", "| Argument | Default | Meaning |", "|---|---|---|", *rows] if rows else []
        entries.append("\n".join([f"## stepwatch {name}", "", command.help, *table]))
    return entries


def pages() -> dict[Path, str]:
    defaults = {type(each) for each in sw.defaults()}
    written, rows = {}, []
    for (page, title, guide), objects in contents().items():
        opening = f"The [guide](../{guide}) has examples."
        entries = [_entry(name, each) for name, each in objects.items()]
        written[f"reference/{page}.md"] = [f"# {title}", opening, *entries]
        links = [
            f"[`{name}`](reference/{page}.md#{name.lower()}){'*' * (each in defaults)}"
            for name, each in objects.items()
            if page not in ("compat", "capabilities")
        ]
        rows.append(f"| [{title}](reference/{page}.md) | {', '.join(links)} |")
    written["reference/cli.md"] = ["# The command line", *_commands()]
    rows.append("| [The command line](reference/cli.md) | |")
    written["reference.md"] = [
        "# Reference",
        "These pages describe every public class and function, with each argument. `help()` and\n"
        "`stepwatch list` show the same text. A star marks the callbacks that are on by default.",
        "\n".join(["| Page | Names |", "|---|---|", *rows]),
    ]
    return {DOCS / name: "\n\n".join([NOTE, *parts]) + "\n" for name, parts in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
