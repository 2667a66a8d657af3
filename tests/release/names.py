"""Lists the public names of the installed stepwatch as plain data."""

import contextlib
import importlib
import inspect
import pkgutil
import re
import tempfile
from pathlib import Path

import typer
from pydantic.fields import FieldInfo

import stepwatch as sw
from stepwatch.cli import app
from stepwatch.compression.recipe import MODIFIERS
from stepwatch.config import registry
from stepwatch.config.schema import config_schema

COMPAT = ("composer", "fkat", "llmcompressor", "mindformers", "neuralops")
ADAPTERS = {
    "LightningCallback": "lightning",
    "PyTorchLightningCallback": "lightning",
    "ComposerCallback": "composer",
    "MindSporeCallback": "mindspore",
}


def _default(value):
    if isinstance(value, FieldInfo):
        value = ... if value.is_required() else value.get_default(call_default_factory=True)
    if value is inspect.Parameter.empty or value is ...:
        return None
    return re.sub(r" at 0x\w+", "", repr(value))


def arguments(function):
    """Each as `name`, `name=default`, `*name` or `**name`. Keyword-only ones follow a `*`."""
    fields = getattr(function, "__pydantic_fields__", {})
    listed = []
    for name, each in inspect.signature(function).parameters.items():
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.kind is each.KEYWORD_ONLY and not any(one.startswith("*") for one in listed):
            listed.append("*")
        is_made = repr(each.default) == "<factory>"
        default = _default(fields[name] if is_made else each.default)
        listed.append(f"{stars}{name}" + ("" if default is None else f"={default}"))
    return [each for each in listed if each != "self"]


def describe(name, value):
    """`{name: arguments}` for it and for the methods that it defines itself."""
    if not inspect.isclass(value):
        return {name: arguments(value) if inspect.isfunction(value) else None}
    has_signature = not issubclass(value, BaseException) and value is not sw.Run
    found = {name: arguments(value) if has_signature and value is not sw.Handle else None}
    inherited = [each for each in value.__mro__[1:] if each.__name__ in sw.__all__]
    fields = getattr(value, "__pydantic_fields__", {})
    for member in dir(value):
        owner = next((each for each in value.__mro__ if member in vars(each)), object)
        is_ours = owner.__module__.startswith("stepwatch") and owner not in inherited
        is_hook = member.startswith("on_") and inherited
        if is_ours and not (member.startswith("_") or member in fields or is_hook):
            attribute = getattr(value, member)
            found[f"{name}.{member}"] = (
                arguments(attribute) if inspect.isfunction(attribute) else None
            )
    return found


def python_names():
    found = {}
    for name in sw.__all__:
        found |= describe(f"stepwatch:{name}", getattr(sw, name))
    for module in (importlib.import_module(f"stepwatch.compat.{each}") for each in COMPAT):
        for name in module.__all__:
            found |= describe(f"{module.__name__}:{name}", getattr(module, name))
    return found


def look_up(recorded):
    """The present arguments of each recorded name that still exists, inherited or not."""
    found = {}
    for name, before in recorded.items():
        with contextlib.suppress(AttributeError):
            value = pkgutil.resolve_name(name)
            found[name] = None if before is None else arguments(value)
    return found


def adapter_names(trainer):
    found = {}
    for name in (name for name, each in ADAPTERS.items() if each == trainer):
        adapter = getattr(sw, name)
        found[f"stepwatch:{name}"] = arguments(adapter)
        found[f"stepwatch:{name}.log_metrics"] = arguments(adapter.log_metrics)
    return found


def yaml_keys():
    """Every key of the JSON Schema as a dotted path, the modifiers' names and the aliases."""

    def walk(node, path):
        if isinstance(node, dict):
            for key, inner in node.get("properties", {}).items():
                yield f"{path}.{key}".lstrip(".")
                yield from walk(inner, f"{path}.{key}")
            yield from (f"{path}.{key}" for key in _schedule_names(node))
            for inner in node.get("anyOf", ()):
                yield from walk(inner, path)

    schema = config_schema()
    sections = {"": schema, **schema["$defs"]}
    keys = {key for name, node in sections.items() for key in walk(node, name)}
    keys |= {f"recipe.{name}" for name in MODIFIERS}
    return sorted(keys | {f"alias.{name}" for name in registry._ALIASES})


def _schedule_names(node):
    return node["propertyNames"]["anyOf"][0]["enum"] if "minProperties" in node else ()


def command_line():
    commands = typer.main.get_command(app).commands
    return {
        name: {
            " ".join([*each.opts, *each.secondary_opts]): str(each.default)
            for each in command.params
        }
        for name, command in commands.items()
    }


class _Look(sw.Callback):
    def on_step_end(self, run):
        parts = {"run": run, "run.clock": run.clock, "run.update": run.update, "run.host": run.host}
        self.members = sorted(
            f"{path}.{name}"
            for path, part in parts.items()
            for name in dir(part)
            if not name.startswith("_")
        )


def of_a_run():
    """The metric keys of a run with every monitor that works on a CPU, and what its hooks see."""
    import torch

    from tests.support.hosts import loop
    from tests.support.hosts.job import Job

    formats = ("local_loss", "local_norm", "device_local_norm", "optimizer_state", "weight_state")
    config = {f"{name}_format": "log" for name in (*formats, "update_ratio")}
    config |= {
        "throughput_baseline": 1,
        "stable_rank_config": {"format": "log", "step_interval": 1},
    }
    callbacks = [
        sw.GradMonitor(log_layer_grad_norms=True),
        sw.SpeedMonitor(flops_per_token=1.0, peak_flops=1e12),
        sw.ActivationMonitor(every=1),
        sw.TrainingStateMonitor(config),
        sw.Rollback(),
        sw.CheckpointSaver(save_interval=2),
        sw.Compression([sw.MagnitudePruningModifier(final_sparsity=0.5, end=3)]),
        sw.CompressionMonitor(every=1),
        sw.GarbageCollector(),
        look := _Look(),
    ]
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng():
        run_dir = Path(folder, "run")
        loop.run(Job(precision="fp16", evaluate_every=2), run_dir, callbacks=callbacks)
        keys = sorted({key for row in sw.read_metrics(run_dir) for key in row})
    return keys, look.members
