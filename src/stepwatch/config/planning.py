"""Resolves the arguments that `observe`, `Watch` and `attach` share."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stepwatch.api.callback import Callback
from stepwatch.api.health import named_objective
from stepwatch.api.sink import Sink
from stepwatch.checkpoint.preemption import Preemption
from stepwatch.checkpoint.rehearsal import rehearsed
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.config.loading import ConfigSource, defaults_beside, describe_config, load_config
from stepwatch.engine.plan import Plan
from stepwatch.sinks.console import Console
from stepwatch.sinks.trainer_loggers import TrainerLoggers
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.notebooks import in_notebook, notebook_name
from stepwatch.verdict.text import describe_verdict

T = TypeVar("T")

LISTENERS: list[Callable[[], None]] = []
"""Are called before each plan is made. That is how `stepwatch run` learns of a script's own."""


def make_plan(
    *,
    callbacks: Sequence[Callback] | None,
    config: ConfigSource | None,
    defaults: bool,
    sinks: Sequence[Sink] | None,
    run_dir: str | os.PathLike[str] | None,
    run_name: str | None,
    resume: bool,
    objective: str,
    has_loggers: bool = False,
) -> Plan:
    for listener in LISTENERS:
        listener()
    loaded = load_config(config)
    chosen = [*loaded.callbacks, *_instances("callbacks", callbacks, Callback)]
    if sinks is None and loaded.sinks is None:
        sinks = [Console(), TrainerLoggers()] if has_loggers else [Console()]
    wanted = bool(defaults and loaded.defaults)
    name = run_name or script_name()
    # Absolute, so that a later chdir cannot split the run over two folders.
    folder = Path(Path("runs", name) if run_dir is None else run_dir).expanduser().absolute()
    plan = Plan(
        name=name,
        folder=folder,
        home=folder,
        has_default_folder=run_dir is None,
        resume=resume,
        defaults=[*defaults_beside(chosen, wanted=wanted), *(_for_notebook(chosen) * wanted)],
        chosen=chosen,
        sinks=[*(loaded.sinks or []), *_instances("sinks", sinks, Sink)],
        describe=describe_config,
        describe_verdict=describe_verdict,
        objective=named_objective(objective),
    )
    return rehearsed(plan)


def _instances(argument: str, given: Any, base: type[T]) -> list[T]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if isinstance(item, type) and issubclass(item, base):
            raise ConfigError(f"{argument} takes instances: write {item.__name__}()")
        if hasattr(item, "initialize_object"):
            raise ConfigError(
                f"{argument} takes instances: call {type(item).__name__}.initialize_object()"
            )
        if not isinstance(item, base):
            raise ConfigError(f"{argument} takes stepwatch.{base.__name__} objects, got {item!r}")
    return list({id(item): item for item in items}.values())


def _for_notebook(chosen: Sequence[Callback]) -> list[Callback]:
    """A run that saves checkpoints saves on an interrupt too, and its cell returns."""
    saves = any(isinstance(each, CheckpointSaver) and not each.weights_only for each in chosen)
    if saves and in_notebook() and not any(isinstance(each, Preemption) for each in chosen):
        return [Preemption(signals=(), exit_code=None)]
    return []


def script_name() -> str:
    if in_notebook():
        return notebook_name()
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return "run" if not name or name.startswith("-") else name
