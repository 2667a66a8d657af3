"""Metric keys and reductions."""

import math
import re
from collections.abc import Collection, Container, Iterable
from typing import Any, Literal, TypeAlias

from stepwatch.api.clock import Stage
from stepwatch.utils.errors import unknown

EVAL_LOSS = "eval/loss"
_STAGE_NAMES = ("val_", "val/", "valid_", "valid/", "validation_", "validation/")
_EVAL_LOSSES = [
    f"{prefix}loss{suffix}"
    for prefix in ("eval/", *(f"eval/{stage}" for stage in _STAGE_NAMES), "eval_", *_STAGE_NAMES)
    for suffix in ("", "_epoch")
]
_REWARD = re.compile(
    r"((train|charts|rollout|env)[/_])?((episod(e|ic)|ep)_)?(reward|return|rew_mean)"
    r"|objective/scores"
)
_OWN_KEYS = re.compile(
    r"step|time|train/(loss|samples|tokens|epoch)"
    r"|(grad|grad_norm|lr|speed|memory|time|guard|stepwatch)/.*"
)


def eval_loss_key(keys: Container[str]) -> str | None:
    """Return the key of the evaluation loss. It varies, because the user may name it."""
    return next((key for key in _EVAL_LOSSES if key in keys), None)


def reward_key(keys: Iterable[str]) -> str | None:
    """Return the key of the reward in reinforcement learning, if it has one of the usual names."""
    return next(filter(_REWARD.fullmatch, keys), None)


def training_key(name: str) -> str:
    """Return the key for a trainer's training metric: its own name, unless that is one of ours."""
    return trainers_key(name, "train") if _OWN_KEYS.fullmatch(name) else name


def never_appeared(callback: object, key: str, seen: Collection[str]) -> str | None:
    """Return an error message if metrics were logged but `key` was not among them, else `None`."""
    if not seen or key in seen:
        return None
    keys = ", ".join(sorted(each for each in seen if not each.startswith("grad_norm/")))
    hint = unknown("metric", key, seen).partition("; valid")[0]
    return f"{type(callback).__name__}'s metric never appeared: {hint} (logged: {keys})"


def evaluation_key(name: str, stage: Stage) -> str:
    """Return `eval/<name>`, with a stage prefix so that a test cannot overwrite a validation."""
    name = name.removeprefix("eval/")
    is_distinct = stage == "validation" or name.startswith(stage)
    return f"eval/{name}" if is_distinct else f"eval/{stage}_{name}"


def trainers_key(name: str, label: str) -> str:
    """Return the key for a trainer's metric, given its data's label: `train`, `eval` or another."""
    if label == "train":
        return f"train/metric/{name}"
    return f"eval/{name}" if label == "eval" else f"eval/{label.removeprefix('eval/')}/{name}"


Reduce: TypeAlias = Literal["mean", "sum", "max", "norm", "none", "local"]
"""How the ranks' values are combined. `norm` is the root of the sum of their squares.

`none` is for a value that is already equal on all ranks. A `local` value is kept per rank."""


def is_number(value: Any) -> bool:
    """Return whether a value is a scalar. A trainer's metric may also be a matrix or a dict."""
    if hasattr(value, "shape"):
        is_text = getattr(getattr(value, "dtype", None), "kind", "") in ("U", "S", "O")
        return bool(math.prod(value.shape) == 1) and not is_text
    return isinstance(value, int | float)
