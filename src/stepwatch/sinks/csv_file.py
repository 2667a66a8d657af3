"""`CSV`: one line for each step."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping

from stepwatch.api.records import Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.run_folder import layout
from stepwatch.utils.configurable import UserPath
from stepwatch.utils.files import atomic_write
from stepwatch.utils.messages import warn


class CSV(Sink):
    """Writes a CSV file with a line for each step and a column for each metric.

    A resume replaces the lines of the steps that it repeats. A file from another run is renamed,
    for example to `metrics.1.csv`.
    """

    close_timeout_s = 30.0

    path: UserPath | None = None
    """The file to write. By default `metrics.csv` in the run folder."""

    def open(self, run: RunInfo) -> None:
        self._path = (self.path or run.folder / layout.CSV).absolute()
        self._columns = ["step", "time"]
        self._last: dict[str, object] = {}
        self._pending: list[dict[str, object]] = []
        if self._path.exists() and not (run.continues and self._adopt_header()):
            self._move_aside()
        # A resumed run repeats the steps after its checkpoint.
        self._rewrite(line for line in self._read() if int(line["step"]) <= run.first_step)

    def write(self, row: Row) -> None:
        if self._pending and self._pending[-1]["step"] == row.step:
            self._pending[-1].update(row.metrics)
        else:
            self._pending.append({"step": row.step, "time": row.time, **row.metrics})

    def flush(self) -> None:
        lines, self._pending = self._pending, []
        known = dict.fromkeys(itertools.chain(self._columns, *lines))
        if len(known) > len(self._columns) or not self._path.exists():
            self._columns, self._last = list(known), {}
            self._rewrite(self._read())
        with self._path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            for line in lines:
                if str(line["step"]) == str(self._last.get("step")):  # Such as an evaluation's row.
                    line = {**self._last, **line, "time": self._last["time"]}
                    file.seek(self._last_offset)
                    file.truncate()
                self._append(file, line)

    def _append(self, file: io.BufferedIOBase, line: Mapping[str, object]) -> None:
        self._last, self._last_offset = dict(line), file.tell()
        file.write(_encoded(line.get(column, "") for column in self._columns))

    def _rewrite(self, lines: Iterable[Mapping[str, object]]) -> None:
        """Replace the whole file, as is needed when a new metric changes the header."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._path) as staged, staged.open("wb") as file:
            file.write(_encoded(self._columns))
            for line in lines:
                self._append(file, line)

    def _read(self) -> Iterator[dict[str, str]]:
        if self._path.exists():
            with self._path.open(encoding="utf-8", newline="") as file:
                # A kill may have left the last line incomplete.
                yield from csv.DictReader(line for line in file if line.endswith("\n"))

    def _adopt_header(self) -> bool:
        """Take the columns from the existing file. Return false if this sink did not write it."""
        with self._path.open(encoding="utf-8", errors="replace", newline="") as file:
            header = next(csv.reader(file), [])
        if header[:2] == self._columns:
            self._columns = header
        return header == self._columns

    def _move_aside(self) -> None:
        path = self._path
        names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
        aside = path.rename(next(each for each in names if not each.exists()))
        warn(f"an earlier {path.name} was moved to {aside}")


def _encoded(cells: Iterable[object]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode(errors="replace")
