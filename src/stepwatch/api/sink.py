"""The base class of every sink."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from stepwatch.api.clock import Clock
from stepwatch.api.records import Incident, Row
from stepwatch.utils.configurable import Configurable


class RunInfo(NamedTuple):
    """What a sink is told about the run."""

    name: str
    folder: Path
    first_step: int
    """Updates completed before this start; above 0 after a resume."""
    clock: Clock
    """The live clock, to read only. It runs a few steps ahead of the rows."""
    host_draws_progress: bool
    rank: int = 0
    run_id: str = ""
    """The same in every start of one run."""
    continues: bool = False
    """Whether the run has had an earlier start in this folder."""
    config: Mapping[str, Any] = MappingProxyType({})
    """As run.json has it, without secrets."""


class Sink(Configurable):
    """A place that metrics and incidents go. Annotated fields are its configuration.

    Every method runs on a thread of the sink's own, on rank 0, so it may block or raise.
    """

    queue_size: ClassVar[int] = 4096
    """Rows that may wait. Past that the oldest are dropped and counted."""

    close_timeout_s: ClassVar[float] = 5.0
    """How long the end of the run waits for this sink, not counting its uploads."""

    fed_by_host: ClassVar[bool] = False
    """Marks a sink that only stands for something that the host does. It gets no thread."""
    _is_tensorboard: ClassVar[bool] = False
    """Such a sink also runs on the other ranks, for their local metrics."""
    _tells_of_every_rank: ClassVar[bool] = False
    """Such a sink also runs on another rank, once that has an incident."""
    _status = "running"
    """In `close`, how the start has ended, as run.json says it."""

    def open(self, run: RunInfo) -> None:
        """Called first. If it raises, the sink gets nothing but `close`."""

    def write(self, row: Row) -> None:
        """Rows come in step order."""

    def write_incident(self, incident: Incident) -> None:
        """Rank 0's incidents, as they happen."""

    def write_file(self, name: str, path: Path) -> None:
        """Take a checkpoint's folder or an artifact. Returning confirms that it is stored."""

    @property
    def takes_files(self) -> bool:
        return type(self).write_file is not Sink.write_file

    def flush(self) -> None:
        """Called after each batch of writes, and a few times a second if it takes no rows."""

    def close(self) -> None:
        """Called last."""

    def _secrets(self) -> Sequence[str]:
        """Text that must reach no file and no log."""
        return ()
