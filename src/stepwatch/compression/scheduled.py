"""One modifier as a run drives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import layers_of
from stepwatch.compression.timeline import Timeline, check_measurable, has_reached
from stepwatch.core.errors import ConfigError
from stepwatch.core.run import Run


class Scheduled:
    """Also what a rollback snapshot holds of the modifier."""

    def __init__(self, name: str, modifier: Modifier, run: Run) -> None:
        self.name = name
        self.modifier = modifier
        self._run = run
        self._timeline = Timeline(modifier.start, modifier.end, modifier.update)

    @property
    def is_on(self) -> bool:
        phase = self._timeline.phase
        return phase == "on" or (phase == "ended" and self.modifier.stays_on)

    def initialize(self) -> None:
        with self._naming_it():
            self.modifier.on_initialize(self._run)
            if type(self.modifier).__module__.partition(".")[0] != "stepwatch":
                self._check_targets()

    def check_times(self) -> None:
        check_measurable(self._run, self.name, self.modifier._times())

    def advance(self) -> None:
        """Before a step's first forward pass."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        self.end_if_due()
        if timeline.phase == "waiting" and has_reached(run.clock, modifier.start):
            self._start()
        if timeline.phase == "on" and timeline.take_update(run.clock):
            modifier.on_update(run, timeline.progress(run.clock))

    def end_if_due(self) -> None:
        """Also right after a step, since the run's last has no other after it."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        if timeline.phase == "ended" or modifier.end is None:
            return
        if has_reached(run.clock, modifier.end) and has_reached(run.clock, modifier.start):
            if timeline.phase == "waiting":
                self._start()
            modifier.on_update(run, 1.0)
            timeline.phase = "ended"
            modifier.on_end(run)

    def finalize(self) -> None:
        modifier, phase = self.modifier, self._timeline.phase
        if phase == "waiting":
            self._run.warn(f"{self.name} did nothing: the run ended before {modifier.start}")
        elif phase == "on" and modifier.end is not None:
            self._run.warn(f"{self.name} did not finish: the run ended before {modifier.end}")
        modifier.on_finalize(self._run)

    def state_dict(self) -> dict[str, Any]:
        return {"timeline": self._timeline.state_dict(), "own": self.modifier.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._timeline.load_state_dict(state["timeline"])
        if state["own"]:
            self.modifier.load_state_dict(state["own"])
        layers_of(self._run).settle()
        self.modifier.on_restore(self._run, self.is_on)

    def _start(self) -> None:
        self._timeline.begin(self._run.clock)
        layers_of(self._run).settle()
        self.modifier.on_start(self._run)

    def _check_targets(self) -> None:
        """A user's modifier may look them up only once it starts, hours into the run."""
        if self.modifier.targets:
            try:
                self.modifier.modules(self._run)
            except ConfigError:
                self.modifier.weights(self._run)

    @contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None
