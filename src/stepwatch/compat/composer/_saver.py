"""`CheckpointSaver` with Composer's defaults and its `(state, event)` functions."""

import enum
import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from stepwatch.api.interval import parse_interval
from stepwatch.api.run import Run
from stepwatch.api.schedules import Every
from stepwatch.checkpoint import naming, saver
from stepwatch.utils.imports import is_instance


class Event(enum.StrEnum):
    """The event that a `save_interval` function receives when the trainer is not Composer.

    Its members are `BATCH_CHECKPOINT` and `EPOCH_CHECKPOINT`. Each equals Composer's event of the
    same name, and that name as a string in upper or lower case.
    """

    BATCH_CHECKPOINT = enum.auto()
    EPOCH_CHECKPOINT = enum.auto()

    def __eq__(self, other: object) -> bool:
        return str(getattr(other, "value", other)).lower() == self.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _Time(int):
    """An integer that, like Composer's `Time`, can be compared with a string such as `100ba`."""

    @property
    def value(self) -> int:
        return int(self)

    __hash__ = int.__hash__


def _comparing(name: str) -> Callable[[int, Any], Any]:
    def compare(self: int, other: Any) -> Any:
        return getattr(int(self), name)(
            parse_interval(other).amount if isinstance(other, str) else other
        )

    return compare


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(_Time, _name, _comparing(_name))


class CheckpointSaver(saver.CheckpointSaver):
    """A `CheckpointSaver` with Composer's defaults, where an integer interval counts epochs.

    Args:
        save_folder: The path or fsspec URL of the folder that holds the checkpoints.
        filename: The name of each checkpoint's folder, as a template.
        artifact_name: Each checkpoint's name in the sinks that take files, as a template. With
            `None`, those sinks get no checkpoints.
        latest_filename: The name of the link to the newest checkpoint. With `None`, there is no
            link.
        overwrite: If true, the run may start in a folder that has checkpoints from later steps.
        weights_only: If true, save only the model. A run never resumes from such a checkpoint.
        save_interval: When to save: a number of epochs, a time string, a schedule, or a function of
            `(state, event)` that returns whether to save.
        num_checkpoints_to_keep: How many of the newest checkpoints to keep. -1 keeps all, and 0
            deletes each one once a sink has stored it.
        folder: The name that Composer's callback has for `save_folder`. If given, it overrides that
            argument.
        latest_artifact_name: Ignored, because the link is never uploaded.
    """

    def __init__(
        self,
        save_folder: str = "{run_name}/checkpoints",
        filename: str = "ep{epoch}-ba{batch}-rank{rank}",
        artifact_name: str | None = "{run_name}/checkpoints/ep{epoch}-ba{batch}-rank{rank}",
        latest_filename: str | None = "latest-rank{rank}",
        overwrite: bool = False,
        weights_only: bool = False,
        save_interval: Any = "1ep",
        num_checkpoints_to_keep: int = -1,
        *,
        folder: str | None = None,
        latest_artifact_name: str | None = None,
    ) -> None:
        is_count = isinstance(save_interval, int) and not isinstance(save_interval, bool)
        super().__init__(
            folder or save_folder,
            filename,
            artifact_name,
            latest_filename,
            overwrite,
            weights_only,
            Every(f"{save_interval}ep") if is_count else save_interval,
            num_checkpoints_to_keep,
        )

    def _ask_function(self, run: Run, events: list[str]) -> bool:
        function, trainer = self.save_interval, run.host.trainer
        assert callable(function)
        if is_instance(trainer, "composer", "Trainer"):
            state, named = trainer.state, sys.modules["composer"].Event
        else:
            state, named = SimpleNamespace(timestamp=_timestamp(run), run_name=run.name), Event
        return any([function(state, named[event]) for event in events])  # noqa: C419


def _timestamp(run: Run) -> SimpleNamespace:
    values = naming.name_values(run)
    times = {
        name: timedelta(seconds=values[name]) if name.endswith("_wct") else _Time(values[name])
        for name in naming.NAME_VARIABLES
        if name not in naming.FOLDER_VARIABLES
    }
    return SimpleNamespace(**times)
