"""Notices a callback that waits for a metric which nothing logs."""

from collections.abc import Collection

from stepwatch.core.errors import unknown
from stepwatch.core.run import Run


def never_appeared(callback: object, key: str, seen: Collection[str]) -> str | None:
    """The complaint, if there is one to make."""
    if not seen or key in seen:
        return None
    keys = ", ".join(sorted(each for each in seen if not each.startswith("grad_norm/")))
    hint = unknown("metric", key, seen).partition("; valid")[0]
    return f"{type(callback).__name__}'s monitor never appeared: {hint} (logged: {keys})"


def may_come_later(run: Run, key: str) -> bool:
    """Whether a key that this start's training has not given can still appear."""
    has_evaluated = bool(run.stopwatch.paused_s["evaluation"])
    return run.host.evaluates_between_starts and key.startswith("eval/") and not has_evaluated
