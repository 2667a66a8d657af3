"""`OutputDistillationModifier`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from stepwatch.api.arrays import Array
from stepwatch.api.run import Run
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.targets import as_target, class_names, layers_of, matches, no_match
from stepwatch.utils.configurable import WHOLE, Positive
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.imports import import_object

Scale = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False), WHOLE]


def _as_teacher(value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError(
            "expected a model, or a function that returns one. A recipe cannot name a teacher; "
            "give it to Compression(recipe, teacher=...)"
        )
    return value


def _as_pairs(value: Any) -> list[Any]:
    targets: list[Any] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        is_pair = isinstance(each, list | tuple) and len(each) == 2
        targets.append([*map(as_target, each)] if is_pair else as_target(each))
    return targets


if TYPE_CHECKING:
    Teacher: TypeAlias = Any
else:
    Teacher = Annotated[
        Any,
        pydantic.PlainValidator(lambda v: _as_teacher(import_object(v) if type(v) is str else v)),
        pydantic.WithJsonSchema({"type": ["string", "null"], "title": "module:function"}),
    ]


class OutputDistillationModifier(Modifier):
    """Adds the distance between the model's outputs and a teacher's to the loss.

    The loss becomes `orig_scale * task_loss + distill_scale * distance`, where the distance is the
    mean over positions and layers. The two terms are logged, unscaled, as `distill/task_loss` and
    `distill/loss`.
    """

    teacher: Annotated[Any, pydantic.PlainValidator(_as_teacher)] = None
    """A model, or a function that returns one. If unset, the `teacher` of `Compression` is used. A
    YAML recipe cannot set it."""
    targets: Annotated[Any, pydantic.PlainValidator(_as_pairs)] = dataclasses.field(
        default=(), kw_only=True
    )
    """The layers whose outputs are compared. Each entry is a name, class or `re:` pattern that
    matches in both models, or a pair of the student's and the teacher's. If empty, the logits are
    compared."""
    comparison: Literal["kl_divergence", "mse", "normalized_mse", "cosine"] | None = None
    """The distance: `kl_divergence`, `mse`, `normalized_mse` or `cosine`. If unset, it is
    `kl_divergence` for the logits and `mse` for layers."""
    temperature: Positive = 1.0
    """The softmax temperature, above 0, for `kl_divergence` only. The distance is KL(teacher ||
    student), multiplied by the square of the temperature."""
    dim: int = -1
    """The dimension that holds the classes or features, for `kl_divergence` and `cosine`."""
    orig_scale: Scale = 1.0
    """The weight of the task loss, 0 or more."""
    distill_scale: Scale = 1.0
    """The weight of the distance, 0 or more."""
    pad_token_id: int | None = None
    """The token ID that marks padding, for inputs without an `attention_mask`. If it is unset too,
    `labels` of -100 mark the padding."""
    student: str = ""
    """The name of the submodule that corresponds to the teacher, such as `net` if the training step
    calls `self.net(x)`. If empty, the whole model is the student."""

    _given_teacher: Any = None

    def on_initialize(self, run: Run) -> None:
        from stepwatch.compression.distillation.pair import LOGITS, StudentTeacher

        modules = layers_of(run).modules()
        if self.student not in modules:
            raise no_match(self.student, "module", modules, {})
        student = _submodules(modules, self.student)
        teacher = layers_of(run).modules(self._load_teacher())
        if teacher[""] is student[""]:
            raise ConfigError("the teacher is the student itself; pass copy.deepcopy(model)")
        layers = self._layer_pairs(student, teacher) if self.targets else [(LOGITS, LOGITS)]
        self._pair: StudentTeacher = StudentTeacher(student, teacher, layers)
        self._batch: Any = None
        self._losses: list[tuple[Array, Array]] = []

    def on_start(self, run: Run) -> None:
        self._pair.switch(True)
        run.announce_model_change()

    def on_batch_start(self, run: Run, batch: Any) -> None:
        self._batch = batch
        if not run.step_starts_after_forward:
            self._pair.clear()

    def on_loss(self, run: Run, loss: Array) -> Array:
        try:
            distances = [self._distance(*each) for each in self._pair.outputs()]
        except ConfigError as error:
            raise ConfigError(f"OutputDistillationModifier: {error}") from None
        distance: Array = sum(distances) / len(distances)
        self._losses.append((loss.detach(), distance.detach()))
        return self.orig_scale * loss + self.distill_scale * distance

    def on_batch_end(self, run: Run) -> None:
        self._batch = None

    def on_gradients(self, run: Run) -> None:
        losses, self._losses = self._losses, []
        for index, key in enumerate(("distill/task_loss", "distill/loss") if losses else ()):
            run.log({key: sum(each[index] for each in losses) / len(losses)})

    def on_end(self, run: Run) -> None:
        self._pair.switch(False)
        run.announce_model_change()

    def on_restore(self, run: Run, is_on: bool) -> None:
        self._pair.switch(is_on)

    def on_close(self, run: Run) -> None:
        self._batch, self._losses = None, []
        if pair := vars(self).pop("_pair", None):
            pair.close()

    def offer_teacher(self, teacher: Any) -> Any:
        """Set the teacher, unless this modifier has its own. `Compression` calls this.

        Args:
            teacher: The `teacher` of `Compression`.

        Returns:
            The teacher that this modifier will use.
        """
        self._given_teacher = teacher if self.teacher is None else self.teacher
        return self._given_teacher

    def _load_teacher(self) -> Any:
        teacher = self._given_teacher
        if teacher is None:
            raise ConfigError("distillation needs a teacher: Compression(recipe, teacher=model)")
        if "Module" not in class_names(teacher):
            import torch

            with torch.random.fork_rng(devices=[]):  # Building a model draws random numbers.
                teacher = teacher()
        if "Module" not in class_names(teacher):
            raise ConfigError(f"the teacher must be a torch.nn.Module, got {teacher!r}")
        return teacher

    def _layer_pairs(
        self, student: dict[str, Any], teacher: dict[str, Any]
    ) -> list[tuple[str, str]]:
        ignored = {name for each in self.ignore for name in _named(each, student, "student")}
        pairs: list[tuple[str, str]] = []
        for target in self.targets:
            left, right = (target, target) if isinstance(target, str) else target
            students, teachers = _named(left, student, "student"), _named(right, teacher, "teacher")
            if len(students) != len(teachers):
                raise ConfigError(
                    f"{target!r} matches {len(students)} modules of the student and "
                    f"{len(teachers)} of the teacher. Name them in pairs."
                )
            pairs += zip(students, teachers, strict=True)
        if not (pairs := [pair for pair in dict.fromkeys(pairs) if pair[0] not in ignored]):
            raise ConfigError("ignore excludes every module that targets selects")
        return pairs

    def _distance(self, name: str, out: Array, target: Array, inputs: Mapping[str, Any]) -> Array:
        from stepwatch.compression.distillation import comparisons

        config = getattr(self._pair.student, "config", None)
        is_in_encoder = "encoder" in name.split(".")
        kept = comparisons.kept_positions(
            out,
            {**(self._batch if isinstance(self._batch, Mapping) else {}), **inputs},
            is_decoder=getattr(config, "is_encoder_decoder", False) and not is_in_encoder,
            pad_token_id=self.pad_token_id,
        )
        comparison = self.comparison or ("mse" if self.targets else "kl_divergence")
        return comparisons.distance(comparison, out, target, kept, self.temperature, self.dim)


def _submodules(modules: dict[str, Any], root: str) -> dict[str, Any]:
    prefix = f"{root}." if root else ""
    inside = {
        name[len(prefix) :]: each for name, each in modules.items() if name.startswith(prefix)
    }
    return {**inside, "": modules[root]}


def _named(target: str, modules: dict[str, Any], whose: str) -> list[str]:
    names = [name for name, module in modules.items() if matches(target, name, module)]
    if not names:
        raise no_match(target, f"module of the {whose}", modules, modules)
    return names
