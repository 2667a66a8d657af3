"""Carries out, between two updates, what the ranks have agreed on."""

from stepwatch.core.dispatch import Dispatcher
from stepwatch.core.requests import Requests
from stepwatch.core.run import Run


def act_on_requests(run: Run, hooks: Dispatcher, requests: Requests) -> None:
    """A rollback comes first, so that a save stores what it restored."""
    if (reason := requests.take("rollback")) is not None:
        if not hooks.listens("on_rollback"):
            run.warn("a rollback was requested, but no callback has an on_rollback hook")
        run.health.rollback_reason = reason
        with run.stopwatch.paused():
            hooks.call("on_rollback")
    if requests.take("save") is not None and run.may_save:
        if run.host.checkpoints:
            run.host.checkpoints.save()
        else:
            run.warn(f"a save was requested, but {run.host.name} cannot save here")
