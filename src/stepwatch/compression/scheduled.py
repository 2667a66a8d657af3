"""One modifier as a run drives it."""

from collections.abc import Sequence
from typing import Any

from stepwatch.api.run import Run
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import layers_of
from stepwatch.compression.timeline import Timeline, check_measurable
from stepwatch.utils.configurable import arguments_of
from stepwatch.utils.errors import ConfigError


class Scheduled:
    """Also what a rollback snapshot holds of the modifier."""

    def __init__(self, name: str, modifier: Modifier, run: Run) -> None:
        self.name = name
        self.modifier = modifier
        self.identity = [type(modifier).__name__, arguments_of(modifier)]
        self._run = run
        self._timeline = Timeline(modifier.start, modifier.end, modifier.update)

    @property
    def is_on(self) -> bool:
        phase = self._timeline.phase
        return phase == "on" or (phase == "ended" and self.modifier.stays_on)

    def initialize(self) -> None:
        try:
            self.modifier.on_initialize(self._run)
            if type(self.modifier).__module__.partition(".")[0] != "stepwatch":
                self._check_targets()
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None

    def check_times(self) -> None:
        check_measurable(self._run, self.name, self.modifier.scheduled_times())

    def advance(self) -> None:
        """Before a step's first forward pass."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        self.end_if_due()
        if timeline.phase == "waiting" and timeline.is_past_start(run.clock):
            self._start()
        if timeline.phase == "on" and timeline.take_update(run.clock):
            modifier.on_update(run, timeline.progress(run.clock))

    def end_if_due(self) -> None:
        """Also right after a step, since the run's last has no other after it."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        if timeline.phase == "ended":
            return
        if timeline.is_past_end(run.clock) and timeline.is_past_start(run.clock):
            if timeline.phase == "waiting":
                if modifier.start != modifier.end and not modifier.stays_on:
                    run.warn(
                        f"{self.name} is on for no step: {modifier.end} had passed at its start"
                    )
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
        loaded = self._run.host.has_weights_of_step
        if phase != "waiting" and loaded is not None and loaded < self._timeline.first_step:
            self._run.warn(
                f"the trainer has loaded its best weights, of step {loaded}, which are from before "
                f"{self.name} started. To keep its work, have the trainer keep its last weights."
            )
        modifier.on_finalize(self._run)

    def state_dict(self) -> dict[str, Any]:
        timeline, own = self._timeline.state_dict(), self.modifier.state_dict()
        return {"identity": self.identity, "timeline": timeline, "own": own}

    def take_over(self, state: dict[str, Any]) -> None:
        """From a modifier of the same class, whose times do not hold any more."""
        self._run.warn(f"{self.name} has changed since the checkpoint, and follows its new fields")
        self.load_state_dict({**state, "timeline": self._timeline.state_dict()})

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


def resume_each(scheduled: Sequence[Scheduled], saved: dict[str, Any]) -> None:
    """The recipe may have been edited, so a state goes by its modifier's fields, not its place."""
    states, changed = list(saved.values()), []
    for each in scheduled:
        same = next((state for state in states if state["identity"] == each.identity), None)
        if same is None:
            changed.append(each)
        else:
            states = [state for state in states if state is not same]
            each.load_state_dict(same)
    for each in changed:
        alike = next((state for state in states if state["identity"][0] == each.identity[0]), None)
        if alike is not None:
            states = [state for state in states if state is not alike]
            each.take_over(alike)
