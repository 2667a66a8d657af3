"""`CheckpointSaver`: what to save, when and where."""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from stepwatch.api.callback import Callback, ResultsNeeded
from stepwatch.api.clock import Clock
from stepwatch.api.run import Run
from stepwatch.api.schedules import (
    JSON_SCHEMA,
    AnyOf,
    Every,
    Moment,
    Schedule,
    as_schedule,
    follows,
)
from stepwatch.checkpoint import naming
from stepwatch.utils.configurable import WHOLE, Count
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.imports import import_object


def _folder(value: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return naming.checked(value, naming.FOLDER_VARIABLES) if isinstance(value, str) else value


def _name(value: str) -> str:
    return naming.checked(value, naming.NAME_VARIABLES)


def _folder_name(value: str) -> str:
    if not value or value.startswith(".") or "/" in value:
        raise ConfigError(f"{value!r} must be one folder's name, with no '/' and no leading '.'")
    return _name(value)


def _interval(value: Any) -> Any:
    # Only a colon makes an import path, so a mistyped time string gets a time string's error.
    if isinstance(value, str) and ":" in value and not value[:1].isdigit():
        value = import_object(value)
    if callable(value):
        return value
    schedule = as_schedule(value)
    if "_rank" in str(schedule.spec()):
        raise ConfigError("all ranks save together, so this schedule cannot depend on the rank")
    return schedule


if TYPE_CHECKING:
    Folder: TypeAlias = str | os.PathLike[str]
    Interval: TypeAlias = Schedule | int | str | Callable[..., bool]
else:
    Folder = Annotated[str, pydantic.BeforeValidator(_folder)]
    Interval = Annotated[
        Any, pydantic.PlainValidator(_interval), pydantic.WithJsonSchema(JSON_SCHEMA)
    ]
Name = Annotated[str, pydantic.AfterValidator(_name)]


class CheckpointSaver(Callback):
    """Saves checkpoints atomically, and resumes from the newest valid one.

    The names are templates. All of them can use `{run_name}`, `{world_size}` and
    `{local_world_size}`, and also `{rank}`, `{local_rank}` and `{node_rank}`, which are always 0.
    All but `save_folder` can also use `{epoch}`, `{batch}` (the step), `{sample}`, `{token}`,
    `{batch_in_epoch}`, `{sample_in_epoch}` and `{token_in_epoch}`, and the wall times
    `{total_wct}`, `{epoch_wct}` and `{batch_wct}` in seconds.
    """

    needs = ("checkpoints",)
    critical = True

    save_folder: Folder | None = None
    """The folder for the checkpoints, as a path or an fsspec URL that all ranks share.

    With `None`, it is `checkpoints/` in the run folder.
    """

    filename: Annotated[str, pydantic.AfterValidator(_folder_name)] = "ep{epoch}-ba{batch}"
    """The name of each checkpoint's folder.

    If that name is taken by a checkpoint that must not be replaced, `-v1`, `-v2` and so on is
    appended.
    """

    artifact_name: Name | None = "{run_name}/checkpoints/ep{epoch}-ba{batch}"
    """The checkpoint's name in sinks that upload files. With `None`, it is not uploaded."""

    latest_filename: Name | None = "latest"
    """The name of a relative link to the newest checkpoint. With `None`, there is no link."""

    overwrite: bool = False
    """If true, start even if the folder has checkpoints from later steps.

    Another run's checkpoint with the same name is then replaced, unless the folder is remote.
    """

    weights_only: bool = False
    """If true, save only the model. A run never resumes from such a checkpoint."""

    save_interval: Interval = AnyOf(Every("1ep"), Every("30min"))
    """When to save: a schedule, a number of steps, a time string such as `30min`, or a function.

    By default, it saves after each epoch and every 30 minutes. The last step is always saved. The
    function, or `module:function` in YAML, takes `(run)` or `(run, event)` and returns whether to
    save.
    """

    num_checkpoints_to_keep: Annotated[int, pydantic.Field(ge=-1), WHOLE] = -1
    """How many of the newest checkpoints to keep.

    With -1, all are kept. With 0, each is deleted once the sinks have uploaded it.
    """

    monitor: str | None = None
    """The key of a metric, such as `eval/loss`, by which the best checkpoints are also kept.

    A step whose `eval/` score is among the best is saved even if no save is due. With `None`,
    checkpoints are not ranked.
    """

    mode: Literal["min", "max"] = "min"
    """`min` if the lowest value of `monitor` is best, or `max` if the highest is."""

    keep_best: Count = 1
    """How many of the best checkpoints by `monitor` to keep, in addition to the newest."""

    def __post_init__(self) -> None:
        self.seen_keys: set[str] = set()
        self.score: tuple[int, float] | None = None
        """The latest step that has a value of `monitor`, and that value."""

    def on_start(self, run: Run) -> None:
        self.seen_keys, self.score = set(), None

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self.monitor is None:
            return
        self.seen_keys.update(metrics)
        if math.isfinite(metrics.get(self.monitor, math.nan)):
            self.score = step, metrics[self.monitor]

    def results_needed(self, run: Run) -> ResultsNeeded:
        # A function, samples and tokens would see a step's counts too late.
        when = self.save_interval
        is_free = isinstance(when, Schedule) and follows(when, "ba", "ep", "dur", "s")
        return "never" if is_free and str(self.monitor or "eval/").startswith("eval/") else "now"

    def function_says_save(self, run: Run, *, new_step: bool, new_epoch: bool) -> bool:
        """Call the `save_interval` function, and return whether it asks for a save.

        stepwatch calls this at each point where it could save.

        Args:
            run: The run.
            new_step: Whether a step has ended since the last call.
            new_epoch: Whether an epoch has ended since the last call.
        """
        events = ["BATCH_CHECKPOINT"] * new_step + ["EPOCH_CHECKPOINT"] * new_epoch
        return bool(events) and self._ask_function(run, events)

    def _ask_function(self, run: Run, events: list[str]) -> bool:
        """A function that takes `(run, event)` is called once for each event."""
        function = self.save_interval
        assert callable(function)
        if len(inspect.signature(function).parameters) < 2:
            return bool(function(run))
        return any([function(run, event) for event in events])  # noqa: C419


class SaveTimer:
    """Checks each saver's interval against all steps since the last save point."""

    def __init__(self, clock: Clock) -> None:
        self._reading = clock.latest._replace(step=clock.step, epoch=clock.epoch)

    def due(self, run: Run, savers: list[CheckpointSaver]) -> list[bool]:
        # The live epoch, since the end of a stream is known only after its last step.
        now = run.clock.latest._replace(step=run.clock.step, epoch=run.clock.epoch)
        clock = dataclasses.replace(run.clock, previous=self._reading, latest=now)
        self._reading = now
        new_step, new_epoch = clock.step > clock.previous.step, clock.epoch > clock.previous.epoch
        steps = range(min(clock.previous.step + 1, clock.step), clock.step + 1)
        moments = [Moment(step, clock, run.rank, run.local_rank, run.warn) for step in steps]

        def is_due(saver: CheckpointSaver) -> bool:
            if isinstance(saver.save_interval, Schedule):
                return (new_step or new_epoch) and any(map(saver.save_interval.fires, moments))
            return saver.function_says_save(run, new_step=new_step, new_epoch=new_epoch)

        return [is_due(saver) for saver in savers]
