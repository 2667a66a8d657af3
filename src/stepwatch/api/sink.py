"""The base class of every sink."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from stepwatch.api.clock import Clock
from stepwatch.api.records import Incident, Row
from stepwatch.utils.configurable import Configurable


class RunInfo(NamedTuple):
    """What a sink is told about the run, in `open`.

    Attributes:
        name: The run's name.
        folder: The run folder.
        first_step: The steps completed before this launch. It is above 0 after a resume.
        clock: The live clock, for reading only. It is a few steps ahead of the rows.
        host_draws_progress: Whether the trainer shows a progress bar of its own.
        rank: The rank that the sink runs on.
        run_id: An ID that is the same in every launch of one run.
        continues: Whether this launch continues an earlier one in the same folder.
        config: The callbacks and sinks with their arguments, as in `run.json`, without secrets.
        status: A function that returns `running`, or in `Sink.close` how the launch ended:
            `finished`, `stopped`, `preempted`, `interrupted` or `crashed`.
        verdict: A function that reads the run folder, and returns the run's verdict as text.
    """

    name: str
    folder: Path
    first_step: int
    clock: Clock
    host_draws_progress: bool
    rank: int = 0
    run_id: str = ""
    continues: bool = False
    config: Mapping[str, Any] = MappingProxyType({})
    status: Callable[[], str] = lambda: "running"
    verdict: Callable[[], str] = str


class Sink(Configurable):
    """The base class of every sink: a place that metrics, incidents and files are sent to.

    Declare arguments as annotated class fields, and override the methods that you need. They all
    run on rank 0, on one thread that belongs to the sink, so they may block. If one raises, the
    first error is logged and training continues.

    Attributes:
        queue_size: How many rows may wait for the sink. Beyond that, the oldest are dropped and
            counted.
        close_timeout_s: How many seconds the end of the run waits for the sink, not counting file
            uploads.
        takes_local_metrics: If true, the sink is also opened on every other rank that logs local
            metrics, and gets only those there.
        takes_local_incidents: If true, the sink is also opened on every other rank that reports an
            incident.
        fed_by_host: If true, the trainer's adapter feeds the sink, and none of its methods is
            called.
    """

    queue_size: ClassVar[int] = 4096
    close_timeout_s: ClassVar[float] = 5.0
    takes_local_metrics: ClassVar[bool] = False
    takes_local_incidents: ClassVar[bool] = False
    fed_by_host: ClassVar[bool] = False

    def open(self, run: RunInfo) -> None:
        """Called first. If it raises, it is called again later, after ever longer waits.

        Once it succeeds, the sink gets this launch's records from their start.

        Args:
            run: The run's name, folder and first step.
        """

    def write(self, row: Row) -> None:
        """Take the metrics of one step. Rows come in step order, and a step can have several.

        Args:
            row: The step, its time and its metrics.
        """

    def write_incident(self, incident: Incident) -> None:
        """Take an incident, as soon as it is reported.

        Args:
            incident: What went wrong.
        """

    def write_file(self, name: str, path: Path) -> bool | None:
        """Store a checkpoint or an artifact.

        Args:
            name: The name to store it under, such as `gpt/checkpoints/ep1-ba500`.
            path: The checkpoint's folder, or the artifact's file.

        Returns:
            `False` to say that it is not stored for good. Anything else confirms it.
        """
        return None

    @property
    def takes_files(self) -> bool:
        """Whether the sink gets files. By default, whether it overrides `write_file`."""
        return type(self).write_file is not Sink.write_file

    def flush(self) -> None:
        """Called after each batch of writes, or a few times a second if the sink has no `write`."""

    def close(self) -> None:
        """Called last, also after a crash."""

    def secret_values(self) -> Sequence[str]:
        """Return strings, such as tokens, that stepwatch must hide in every file and message."""
        return ()
