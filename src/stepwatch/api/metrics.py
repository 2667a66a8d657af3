"""Metric keys and reductions."""

import math
from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from stepwatch.api.clock import Stage
from stepwatch.utils.errors import unknown


def never_appeared(callback: object, key: str, seen: Collection[str]) -> str | None:
    """The complaint, if there is one to make."""
    if not seen or key in seen:
        return None
    keys = ", ".join(sorted(each for each in seen if not each.startswith("grad_norm/")))
    hint = unknown("metric", key, seen).partition("; valid")[0]
    return f"{type(callback).__name__}'s monitor never appeared: {hint} (logged: {keys})"


def evaluation_key(name: str, stage: Stage) -> str:
    """`eval/<name>`. A test's names are kept from overwriting a validation's at the same step."""
    name = name.removeprefix("eval/")
    is_distinct = stage == "validation" or name.startswith(stage)
    return f"eval/{name}" if is_distinct else f"eval/{stage}_{name}"


def trainers_key(name: str, label: str) -> str:
    """Of a metric that a trainer keeps under the label of its data: `train`, `eval` or another."""
    if label == "train":
        return f"train/metric/{name}"
    return f"eval/{name}" if label == "eval" else f"eval/{label.removeprefix('eval/')}/{name}"


Reduce: TypeAlias = Literal["mean", "sum", "max", "norm", "none", "local"]
"""How ranks' values become one: `norm` is the root of the sum of their squares.

`none` is for a value that is already the same on all, and a `local` one stays with its rank.
"""


def is_number(value: Any) -> bool:
    """A trainer's metric may also give a matrix or a dict."""
    if hasattr(value, "shape"):
        return bool(math.prod(value.shape) == 1)
    return isinstance(value, int | float)
