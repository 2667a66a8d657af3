"""Saves and loads the state of the clock and the callbacks, for checkpoints."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from stepwatch.api.callback import Callback, by_unique_name
from stepwatch.api.clock import Clock
from stepwatch.api.schedules import Schedule
from stepwatch.utils.errors import StepwatchError

STATE_VERSION = 1


def check_version(state: Mapping[str, Any]) -> None:
    version = state.get("format_version")
    if not isinstance(version, int):
        raise StepwatchError("this is not a stepwatch state: it has no 'format_version'")
    if version > STATE_VERSION:
        raise StepwatchError(
            f"the saved state has format version {version}, and this stepwatch reads up to "
            f"{STATE_VERSION}. Upgrade stepwatch to resume from it."
        )


def load_clock(clock: Clock, state: Mapping[str, Any]) -> None:
    clock.load_state_dict(state["clock"])


def save_callbacks(callbacks: Sequence[Callback]) -> dict[str, Any]:
    return {
        name: {
            "state": copy.deepcopy(callback.state_dict()),
            "schedules": {key: each.state_dict() for key, each in _schedules(callback).items()},
        }
        for name, callback in by_unique_name(callbacks).items()
    }


def load_callbacks(callbacks: Sequence[Callback], states: Mapping[str, Any]) -> None:
    """Load each callback's state. A callback that the saved run did not have is left as it is."""
    for name, callback in by_unique_name(callbacks).items():
        saved = copy.deepcopy(states.get(name, {}))
        if saved.get("state"):
            callback.load_state_dict(saved["state"])
        for key, schedule in _schedules(callback).items():
            state = saved.get("schedules", {}).get(key)
            # If the schedule was changed between launches, its saved state no longer fits.
            if state and state.keys() == schedule.state_dict().keys():
                schedule.load_state_dict(state)


def _schedules(callback: Callback) -> dict[str, Schedule]:
    return {key: value for key, value in vars(callback).items() if isinstance(value, Schedule)}
