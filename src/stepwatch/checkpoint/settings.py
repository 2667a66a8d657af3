"""The settings that a script asks for, and how they differ from those of a saved run."""

import os
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from stepwatch.engine.plan import Plan
from stepwatch.run_folder import strict_json
from stepwatch.utils.secrets import scrubbed_command, scrubbed_settings

Settings: TypeAlias = dict[str, Any]
"""JSON values by name, such as `{"lr": 0.001, "batch_size": 32}`."""
Changes: TypeAlias = dict[str, list[Any]]
"""The old and the new value of each setting that has changed."""

TOTALS = ("total_steps", "total_epochs")
HINTS = ("command", "model")
"""A change in one of these may mean another experiment, but it may be as harmless as `--resume`."""
_WITHOUT_EFFECT = (*HINTS, *TOTALS, "seed")
"""A resume restores the random generators, so the seed no longer matters."""

_BOOKKEEPING = re.compile(
    r"^(args|hparams|data_hparams)/(.*_)?("
    r"(dir|path|file|folder|root|name|port|url|gpus?|devices?|nodes|workers|seed|epochs?)$"
    r"|(resume|ckpt|checkpoint|log|logging|logger|save|report|hub|trackio|wandb|project|tqdm"
    r"|verbose|debug|eval|evaluation|do|ddp|pin|prefetch|multiprocessing)(_|$)"
    r"|(local|global|node)_rank$|world_size$|max_steps$"
    r"|per_device_train_batch_size$|gradient_accumulation_steps$)"
)
"""Arguments that are recorded but not compared. They say where and how a run is logged, saved and
launched, or they repeat another setting."""
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MOST_ITEMS = 100


def ask(plan: Plan, settings: Mapping[str, Any]) -> None:
    """Add to the plan's settings, as they are stored: as JSON, and without secrets."""
    secrets = [secret for sink in plan.sinks for secret in sink.secret_values()]
    plain = strict_json.plain({"command": scrubbed_command(sys.argv), **settings})
    plan.settings.update(_without_addresses(scrubbed_settings(plain, secrets)))


def arguments(prefix: str, given: Mapping[str, Any]) -> Settings:
    """Return a trainer's arguments as settings, except those that are objects or data."""
    return {f"{prefix}/{name}": value for name, value in given.items() if _is_simple(value)}


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """Compare the settings that both have. One that either lacks is unknown, not changed."""
    compared = (name for name in new if name in old and not _BOOKKEEPING.search(name))
    return {name: [old[name], new[name]] for name in compared if old[name] != new[name]}


def without(changed: Changes, names: Collection[str]) -> Changes:
    return {name: values for name, values in changed.items() if name not in names}


def effective(changed: Changes) -> Changes:
    """Return the changes that alter the steps after a resume."""
    return without(changed, _WITHOUT_EFFECT)


def _is_simple(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        items = list(value.values()) if isinstance(value, Mapping) else value
        return len(items) <= _MOST_ITEMS and all(map(_is_simple, items))
    return value is None or isinstance(value, bool | int | float | str | os.PathLike)


def _without_addresses(value: Any) -> Any:
    """An object's default `repr` has its address, which differs in every process."""
    if isinstance(value, dict):
        return {key: _without_addresses(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_addresses(item) for item in value]
    return _ADDRESS.sub("", value) if isinstance(value, str) else value
