"""`Compression`, which calls the hooks of a recipe's modifiers at their scheduled times."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Annotated, Any

import pydantic

from stepwatch.api.arrays import Array
from stepwatch.api.callback import Callback, by_unique_name
from stepwatch.api.run import Run
from stepwatch.compression.distillation.modifier import OutputDistillationModifier, Teacher
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.quantization.modifier import check_disjoint, write_quantized_model
from stepwatch.compression.recipe import load_recipe
from stepwatch.compression.targets import layers_of
from stepwatch.compression.timeline import Timeline, check_measurable
from stepwatch.utils.configurable import arguments_of
from stepwatch.utils.errors import ArgumentError, ConfigError


class Compression(Callback):
    """Prunes, quantizes and distils the model during training, following a recipe.

    In a run that clips gradients, it costs one more pass over the gradients per step, because a
    modifier's `on_before_optimizer` may edit them after they were measured.
    """

    needs = ("layers", "updates", "statistics")
    critical = True
    restore_on_rollback = False  # `on_start` registers each modifier with the snapshots instead.

    recipe: Annotated[Any, pydantic.WithJsonSchema({"type": ["string", "array", "object"]})]
    """The modifiers to apply: a list of `Modifier` objects or of `name: arguments` entries, YAML
    text, or the path of a YAML file. llm-compressor's recipe layout is also accepted."""
    teacher: Teacher = dataclasses.field(default=None, kw_only=True)
    """The teacher for distillation modifiers that have none of their own: a model, a function that
    returns one, or its import path (`module:function`). Only distillation needs it."""
    stage: str | None = dataclasses.field(default=None, kw_only=True)
    """The name of the stage to run, if an llm-compressor recipe has several. Otherwise leave it
    unset."""

    def __post_init__(self) -> None:
        try:
            self.recipe = load_recipe(self.recipe, self.stage)
        except ArgumentError as error:
            raise ArgumentError([each.under("recipe") for each in error.problems]) from None
        self._scheduled: list[ScheduledModifier] = []
        self._saved: dict[str, Any] = {}
        """The modifiers' state before the run starts and after it ends."""

    def on_start(self, run: Run) -> None:
        if not run.is_training:
            return
        saved = self._saved if run.clock.step else {}
        self._scheduled = [
            ScheduledModifier(name, modifier, run)
            for name, modifier in by_unique_name(self.recipe.modifiers).items()
        ]
        self._has_live_state = False
        self._assign_teachers()
        for each in self._scheduled:
            each.initialize()
        check_disjoint(self.recipe.modifiers)
        _restore_modifiers(self._scheduled, saved)
        for each in self._scheduled:
            if run.host.snapshots:
                run.host.snapshots.include(each)
        self._has_live_state, self._first_step = True, run.clock.step
        if not run.clock.step:
            self._advance()

    def on_step_start(self, run: Run) -> None:
        if run.clock.step <= self._first_step + 1:  # The first step shows what can be counted.
            for each in self._scheduled:
                each.check_times()
        if not run.step_starts_after_forward:
            self._advance()

    def on_batch_start(self, run: Run, batch: Any) -> None:
        for modifier in self._active(run):
            modifier.on_batch_start(run, batch)

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        for modifier in self._active(run):
            replacement = modifier.on_loss(run, loss)
            loss = loss if replacement is None else replacement
        return loss

    def on_batch_end(self, run: Run) -> None:
        for modifier in self._active(run):
            modifier.on_batch_end(run)

    def on_gradients(self, run: Run) -> None:
        for modifier in self._active(run):
            modifier.on_gradients(run)

    def on_before_optimizer(self, run: Run) -> None:
        for modifier in self._active(run):
            modifier.on_before_optimizer(run)

    def on_after_update(self, run: Run) -> None:
        for modifier in self._active(run):
            modifier.on_after_optimizer(run)

    def on_step_end(self, run: Run) -> None:
        for each in self._scheduled:
            each.end_if_due()
        if run.step_starts_after_forward:  # The next step will start after its forward pass.
            self._advance()

    def on_save(self, run: Run) -> None:
        for each in self._scheduled:
            each.modifier.on_save(run)

    def on_finish(self, run: Run) -> None:
        if self._scheduled:
            self._cache_state()
            for each in self._scheduled:
                each.finalize()
            write_quantized_model(run, self.recipe.modifiers)

    def on_close(self, run: Run) -> None:
        with ExitStack() as closing:
            for each in self._scheduled:
                closing.callback(each.modifier.on_close, run)
            closing.callback(self._scheduled.clear)
            if self._scheduled:
                self._cache_state()

    def state_dict(self) -> dict[str, Any]:
        if self._scheduled and self._has_live_state:
            return {each.name: each.state_dict() for each in self._scheduled}
        return self._saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _assign_teachers(self) -> None:
        modifiers = self.recipe.modifiers
        distilling = [each for each in modifiers if isinstance(each, OutputDistillationModifier)]
        teachers = [each.offer_teacher(self.teacher) for each in distilling]
        for each in modifiers:
            each.exclude_modules(teachers)

    def _cache_state(self) -> None:
        """Keep the state for later checkpoints. Masks are derived from the unconverted weights."""
        self._saved, self._has_live_state = self.state_dict(), False

    def _advance(self) -> None:
        for each in self._scheduled:
            each.advance()

    def _active(self, run: Run) -> Iterator[Modifier]:
        return (each.modifier for each in self._scheduled if each.is_on and run.stage == "train")


class ScheduledModifier:
    """A modifier and its timeline in one run. Rollback snapshots save and restore this object."""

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
        """Start, update or end the modifier as due. Call it before a step's first forward pass."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        self.end_if_due()
        if timeline.phase == "waiting" and timeline.is_past_start(run.clock):
            self._start()
        if timeline.phase == "on" and timeline.take_update(run.clock):
            modifier.on_update(run, timeline.progress(run.clock))

    def end_if_due(self) -> None:
        """Also called right after each step, because no `advance` follows the run's last step."""
        run, modifier, timeline = self._run, self.modifier, self._timeline
        if timeline.phase == "ended":
            return
        if timeline.is_past_end(run.clock) and timeline.is_past_start(run.clock):
            if timeline.phase == "waiting":
                if modifier.start != modifier.end and not modifier.stays_on:
                    run.warn(
                        f"{self.name} is never active: it starts after its end, {modifier.end}"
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
                f"the trainer loaded its best weights (step {loaded}), which are from before "
                f"{self.name} started. To keep the compression, turn off load_best_model_at_end."
            )
        modifier.on_finalize(self._run)

    def state_dict(self) -> dict[str, Any]:
        timeline, own = self._timeline.state_dict(), self.modifier.state_dict()
        return {"identity": self.identity, "timeline": timeline, "own": own}

    def load_edited(self, state: dict[str, Any]) -> None:
        """Load the state of a modifier of the same class with other fields, on a new timeline."""
        self._run.warn(f"{self.name} has changed since the checkpoint; its new settings apply")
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
        """Fail early: a user's modifier may not look up its targets until hours into the run."""
        if self.modifier.targets:
            try:
                self.modifier.modules(self._run)
            except ConfigError:
                self.modifier.weights(self._run)


def _restore_modifiers(scheduled: Sequence[ScheduledModifier], saved: dict[str, Any]) -> None:
    """Match saved states to modifiers by their fields, because the recipe may have been edited."""
    states, changed = list(saved.values()), []
    for each in scheduled:
        same = next((state for state in states if state["identity"] == each.identity), None)
        if same is None:
            changed.append(each)
        else:
            states = [state for state in states if state is not same]
            each.load_state_dict(same)
    for each in changed:
        match = next((state for state in states if state["identity"][0] == each.identity[0]), None)
        if match is not None:
            states = [state for state in states if state is not match]
            each.load_edited(match)
