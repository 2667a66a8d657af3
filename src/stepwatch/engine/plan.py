"""The user's callbacks, sinks and settings, resolved and validated before the run starts."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stepwatch.api.callback import Callback, overrides
from stepwatch.api.health import Objective
from stepwatch.api.host import Capability
from stepwatch.api.ranks import Ranks
from stepwatch.api.sink import Sink
from stepwatch.utils.errors import UnsupportedError
from stepwatch.utils.messages import warn

_NEEDS_OF_HOOKS: dict[str, Capability] = {
    "on_loss": "updates",
    "on_gradients": "updates",
    "on_after_update": "updates",
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    folder: Path
    home: Path
    """The folder that the script means. `folder` is another one if this holds another run."""
    has_default_folder: bool
    resume: bool
    defaults: Sequence[Callback]
    """The default callbacks that the user has not replaced."""
    chosen: Sequence[Callback]
    """The callbacks that the user named."""
    sinks: Sequence[Sink]
    describe: Callable[[Sequence[Callback], Sequence[Sink]], Mapping[str, Any]]

    describe_verdict: Callable[[Path], str]
    objective: Objective | None = None
    """`None` if it is to be recognized."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the script asks for. The trainer's adapter adds each setting once it is known."""
    weights_mark: object = None
    """A cheap fingerprint of the weights that the script built, if it is known."""
    is_rehearsal: bool = False
    """If true, nothing outside `folder` may be written, and no tracker may be told."""

    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Shared by all engines that start from this plan, including those in spawned workers."""

    @property
    def callbacks(self) -> list[Callback]:
        return [*self.defaults, *self.chosen]

    @property
    def config(self) -> Mapping[str, Any]:
        """The callbacks and sinks, as a configuration from which they can be rebuilt."""
        return self.describe(self.callbacks, self.sinks)

    @property
    def reads_vitals(self) -> bool:
        return any("vitals" in callback.get_needs() for callback in self.callbacks)

    def before_start(self, ranks: Ranks) -> None:
        for callback in self.callbacks:
            if overrides(callback, "on_before_start"):
                callback.on_before_start(ranks)

    def served_by(self, host: str, lacks: Mapping[Capability, str]) -> "Plan":
        """Drop default callbacks that the trainer does not support. Raise for the user's own."""
        served = [each for each in self.callbacks if not _unmet(each, lacks)]
        if len(served) == len(self.callbacks):
            return self
        faults = [
            f"{type(callback).__name__} needs {need}, but {lacks[need]}"
            for callback in self.callbacks
            for need in _unmet(callback, lacks)
        ]
        working = ", ".join(type(each).__name__ for each in served) or "none"
        details = f"{'. '.join(faults)}. Callbacks that work here: {working}."
        if any(_unmet(callback, lacks) for callback in self.chosen):
            raise UnsupportedError(f"{host} does not support every callback. {details}")
        warn(f"some default callbacks are disabled in {host}. {details}")
        return replace(self, defaults=[each for each in self.defaults if not _unmet(each, lacks)])


def _unmet(callback: Callback, lacks: Mapping[Capability, str]) -> list[Capability]:
    implied = {need for hook, need in _NEEDS_OF_HOOKS.items() if overrides(callback, hook)}
    return sorted({*callback.get_needs(), *implied} & lacks.keys())
