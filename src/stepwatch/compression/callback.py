"""`Compression`: drives a recipe's modifiers through one run."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any

import pydantic

from stepwatch.api.callback import Callback, by_unique_name
from stepwatch.api.host import Array
from stepwatch.api.run import Run
from stepwatch.compression.distillation.modifier import OutputDistillationModifier, Teacher
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.quantization.modifier import check_disjoint, write_quantized_model
from stepwatch.compression.recipe import load_recipe
from stepwatch.compression.scheduled import Scheduled, resume_each
from stepwatch.utils.errors import ArgumentError


class Compression(Callback):
    """Prunes, quantizes and distils while the model trains, as a recipe says."""

    needs = ("layers", "updates", "statistics")
    critical = True
    restore_on_rollback = False  # Each modifier joins the snapshots itself, in `on_start`.

    recipe: Annotated[Any, pydantic.WithJsonSchema({"type": ["string", "array", "object"]})]
    """Modifiers, or a recipe as a file's path, YAML text or plain data."""
    teacher: Teacher = dataclasses.field(default=None, kw_only=True)
    """For distillation: a model, or a function that returns one."""
    stage: str | None = dataclasses.field(default=None, kw_only=True)
    """Which stage to run, of an llm-compressor recipe that has several."""

    def __post_init__(self) -> None:
        try:
            self.recipe = load_recipe(self.recipe, self.stage)
        except ArgumentError as error:
            raise ArgumentError([each.under("recipe") for each in error.problems]) from None
        self._scheduled: list[Scheduled] = []
        self._saved: dict[str, Any] = {}
        """The state while no run is under way."""

    def on_start(self, run: Run) -> None:
        if not run.is_training:
            return
        saved = self._saved if run.clock.step else {}
        self._scheduled = [
            Scheduled(name, modifier, run)
            for name, modifier in by_unique_name(self.recipe.modifiers).items()
        ]
        self._is_whole = False
        self._introduce_teachers()
        for each in self._scheduled:
            each.initialize()
        check_disjoint(self.recipe.modifiers)
        resume_each(self._scheduled, saved)
        for each in self._scheduled:
            if run.host.snapshots:
                run.host.snapshots.include(each)
        self._is_whole, self._first_step = True, run.clock.step
        if not run.clock.step:
            self._advance()

    def on_step_start(self, run: Run) -> None:
        if run.clock.step <= self._first_step + 1:  # What can be counted shows after one step.
            for each in self._scheduled:
                each.check_times()
        if not run.step_starts_after_forward:
            self._advance()

    def on_batch_start(self, run: Run, batch: Any) -> None:
        for modifier in self._on(run):
            modifier.on_batch_start(run, batch)

    def on_loss(self, run: Run, loss: Array) -> Array | None:
        for modifier in self._on(run):
            replacement = modifier.on_loss(run, loss)
            loss = loss if replacement is None else replacement
        return loss

    def on_batch_end(self, run: Run) -> None:
        for modifier in self._on(run):
            modifier.on_batch_end(run)

    def on_gradients(self, run: Run) -> None:
        for modifier in self._on(run):
            modifier.on_gradients(run)

    def on_before_optimizer(self, run: Run) -> None:
        for modifier in self._on(run):
            modifier.on_before_optimizer(run)

    def on_after_update(self, run: Run) -> None:
        for modifier in self._on(run):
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
            self._keep_state()
            for each in self._scheduled:
                each.finalize()
            write_quantized_model(run, self.recipe.modifiers)

    def on_close(self, run: Run) -> None:
        with ExitStack() as closing:
            for each in self._scheduled:
                closing.callback(each.modifier.on_close, run)
            closing.callback(self._scheduled.clear)
            if self._scheduled:
                self._keep_state()

    def state_dict(self) -> dict[str, Any]:
        if self._scheduled and self._is_whole:
            return {each.name: each.state_dict() for each in self._scheduled}
        return self._saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _introduce_teachers(self) -> None:
        modifiers = self.recipe.modifiers
        distilling = [each for each in modifiers if isinstance(each, OutputDistillationModifier)]
        teachers = [each.offer_teacher(self.teacher) for each in distilling]
        for each in modifiers:
            each.exclude_modules(teachers)

    def _keep_state(self) -> None:
        """For a checkpoint after the run. Masks are read off the weights, so before conversion."""
        self._saved, self._is_whole = self.state_dict(), False

    def _advance(self) -> None:
        for each in self._scheduled:
            each.advance()

    def _on(self, run: Run) -> Iterator[Modifier]:
        return (each.modifier for each in self._scheduled if each.is_on and run.stage == "train")
