"""Our saver, with Composer's defaults and its way to ask a function."""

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
    """Under another trainer. Equal to Composer's event, and to its name in either case."""

    BATCH_CHECKPOINT = enum.auto()
    EPOCH_CHECKPOINT = enum.auto()

    def __eq__(self, other: object) -> bool:
        return str(getattr(other, "value", other)).lower() == self.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _Time(int):
    """As Composer's, it compares with a time string such as `100ba`."""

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
    """A whole number as `save_interval` counts epochs."""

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
        """`folder` is the callback's name for `save_folder`. No link is uploaded."""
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
