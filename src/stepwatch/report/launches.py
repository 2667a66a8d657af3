"""The table of a run's launches: how each ended, and whether its resume was verified."""

from typing import Any, NamedTuple

from stepwatch.api.records import Incident
from stepwatch.utils.messages import counted
from stepwatch.verdict.glance import MOST_KILLS, Glance
from stepwatch.verdict.history import Line


class Launch(NamedTuple):
    number: int
    start: Line
    ending: str
    kill: Incident | None
    resume: str


def launches_of(run: Glance, most: int) -> list[Launch]:
    """Return the latest launches."""
    killed = run.killed_launches()[-min(most, MOST_KILLS) :]
    kills = {id(start): run.kill_of(start, following) for start, following in killed}
    return [
        Launch(number, start, _ending(run, start), kills.get(id(start)), _resume(start))
        for number, start in list(enumerate(run.starts))[-most:]
    ]


def _ending(run: Glance, start: Line) -> str:
    if start.get("status") != "running":
        return str(start.get("status"))
    return run.state if start is run.start else "killed"


def _resume(start: Line) -> str:
    check: Any = start.get("resume")
    if not isinstance(check, dict):
        is_idle = start.get("end_step") == start["step"]
        return "Not verified" if start["step"] and not is_idle else ""
    if check.get("differs") or check.get("state") == "differs":
        what = check.get("differs")
        return f"Not exact: {_listed(what)}" if what else "Not exact: the loaded state differs"
    verified = ["the loaded state"] * (check.get("state") == "verified")
    if type(steps := check.get("verified_steps")) is int and steps:
        verified.append(f"{counted(steps, 'step')} done before")
    text = f"Verified on {' and '.join(verified)}." if verified else "Not verified."
    for key, label in (("changed", "Changed"), ("doubts", "In doubt")):
        text += f" {label}: {_listed(check[key])}." if check.get(key) else ""
    return text


def _listed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | dict) else str(value)
