"""The template variables in the names of checkpoints and their folders."""

import os
import string
from typing import Any

from stepwatch.api.run import Run
from stepwatch.utils.errors import ConfigError, unknown

FOLDER_VARIABLES = ("run_name", "rank", "local_rank", "node_rank", "world_size", "local_world_size")
NAME_VARIABLES = (
    *FOLDER_VARIABLES,
    *(f"{unit}{part}" for unit in ("batch", "sample", "token") for part in ("", "_in_epoch")),
    *("epoch", "total_wct", "epoch_wct", "batch_wct"),
)


def checked(template: str, variables: tuple[str, ...]) -> str:
    try:
        for _, name, _, _ in string.Formatter().parse(template):
            if name is not None and name not in variables:
                raise ConfigError(unknown("variable", name, variables))
        template.format_map({name: _example(name) for name in variables})
    except ValueError as error:
        raise ConfigError(f"bad template {template!r}: {error}") from None
    return template


def has_step(template: str) -> bool:
    return any(name == "batch" for _, name, _, _ in string.Formatter().parse(template))


def folder_values(run_name: str, world_size: int) -> dict[str, Any]:
    """All ranks share one folder, so the rank variables are always 0."""
    return {
        "run_name": run_name,
        **dict.fromkeys(("rank", "local_rank", "node_rank"), 0),
        "world_size": world_size,
        "local_world_size": int(os.environ.get("LOCAL_WORLD_SIZE", world_size)),
    }


def name_values(run: Run) -> dict[str, Any]:
    clock = run.clock
    now, start = clock.latest, clock.epoch_start
    return {
        **folder_values(run.name, run.world_size),
        "epoch": clock.epoch,
        "batch": clock.step,
        "batch_in_epoch": clock.step - start.step,
        "sample": now.samples or 0,
        "sample_in_epoch": (now.samples or 0) - (start.samples or 0),
        "token": now.tokens or 0,
        "token_in_epoch": (now.tokens or 0) - (start.tokens or 0),
        "total_wct": round(now.elapsed_s, 3),
        "epoch_wct": round(now.elapsed_s - start.elapsed_s, 3),
        "batch_wct": round(now.elapsed_s - clock.previous.elapsed_s, 3),
    }


def _example(name: str) -> Any:
    return "" if name == "run_name" else 0.0 if name.endswith("_wct") else 0
