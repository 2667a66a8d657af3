"""Decides by their names which values of a log are the step, the loss and so on."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepwatch.utils.errors import ConfigError, unknown

_TRAIN = "(train_|training_|trainer_)?"
_EVAL = "(val|valid|validation|eval|dev)"
# For each column, patterns from the most to the least specific. They match names in snake case.
_PATTERNS = {
    "step": (
        "step",
        f"{_TRAIN}(global_?)?steps?",
        "iter(ation)?s?(_num)?|(num_)?updates?",
        ".*step.*",
        "batch(_idx)?",
    ),
    "loss": (
        f"{_TRAIN}loss_step|loss_train_(step|batch|iter)|{_TRAIN}(step|batch)_loss",
        f"{_TRAIN}loss(_train(ing)?)?",
        f"{_TRAIN}(total_loss|loss_total|lm_loss)|loss_train_total",
        ".*loss.*",
    ),
    "grad_norm": (
        f"{_TRAIN}grad(ient)?_?norm(_step)?",
        "grad_.*_norm_total(_step)?",
        "(.*_)?(g|(total_)?grad(ient)?_?|total_)norm|norm",
    ),
    "rate": (f"{_TRAIN}(charts_)?(lr|learning_?rate)(_.*)?",),
    "eval_loss": (
        f"(eval_)?{_EVAL}_?loss(_epoch)?|loss_{_EVAL}",
        f"(.*_)?{_EVAL}_(.*_)?loss|test_loss|loss_test",
    ),
}
_NOT_A_VALUE = "scale|min|max|time|per|sec|momentum|decay|weight|coef|skipped|checkpoint"
_EXCLUDED = re.compile(rf"(^|_)({_NOT_A_VALUE})(_|$)")
_NOT_TRAINING = re.compile(rf"(^|_)({_EVAL}|test|epoch)(_|$)|{_EVAL}loss")
# These win over other names that match equally well.
_USUAL = (
    *("step", "iter", "iteration", "train/loss", "loss"),
    *("grad/norm", "grad_norm", "eval/loss", "eval_loss"),
)
_FLAGS = {"rate": "lr"}


class Columns(NamedTuple):
    step: str | None = None
    loss: str | None = None
    grad_norm: str | None = None
    rate: str | None = None
    eval_loss: str | None = None


def snake(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def split_run(name: str) -> tuple[str, str]:
    """Return the run and the metric. W&B's exports name a column `<run> - <metric>`."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


def matches(role: str, names: Iterable[str], chosen: str | None) -> list[str]:
    metrics = {name: snake(split_run(name)[1]) for name in names}
    if chosen:
        exact = [name for name in metrics if name == chosen]
        return exact or [k for k, each in metrics.items() if snake(chosen) in (each, snake(k))]
    for pattern in _PATTERNS[role]:
        found = [
            name
            for name, each in metrics.items()
            if re.fullmatch(pattern, each) and not _EXCLUDED.search(each)
            if role == "eval_loss" or not _NOT_TRAINING.search(each)
            if not (role == "step" and ("loss" in each or "norm" in each))
        ]
        if found:
            return found
    return []


def choose(role: str, counts: Mapping[str, int], chosen: str | None) -> str | None:
    found = sorted(matches(role, counts, chosen), key=lambda name: -counts[name])
    if chosen and not found:
        raise ConfigError(unknown("column", chosen, counts))
    if len(found) > 1:
        usual = [name for name in _USUAL if name in found]
        is_main = counts[found[0]] >= 3 * counts[found[1]] > 0  # Beside a summary or an estimate.
        shared = [name for name in found if role == "step" and not split_run(name)[0]]
        found = found[:1] if is_main else usual[:1] or shared or found
    if len(found) > 1:
        raise ConfigError(
            f"{', '.join(map(repr, found))} could each be the {role}. Choose with {flag(role)}."
        )
    return found[0] if found else None


def flag(role: str) -> str:
    return f"--{_FLAGS.get(role, role).replace('_', '-')}"


def no_column(role: str, names: Iterable[str]) -> ConfigError:
    shown = ", ".join(list(names)[:20])[:300]
    return ConfigError(f"there is no {role} column among: {shown}. Name it with {flag(role)}.")
