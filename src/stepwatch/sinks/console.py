"""`Console`: progress on standard output."""

import logging
import math
import sys
from typing import Any

from rich.console import Console as Terminal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.sinks.formatting import headline_keys, labelled
from stepwatch.utils.configurable import Positive

_ETA = "time/eta_s"
_BAR_WIDTH = 16


class Console(Sink):
    """Shows a progress bar with ETA on a terminal, and plain lines in a log file.

    It also prints incidents, evaluation results and, at the end, the run's verdict. If the trainer
    has its own progress bar, a terminal gets only the incidents and the verdict.
    """

    keys: list[str] | None = None
    """A list of the metric keys to show. By default the loss, gradient norm, learning rate,
    throughput, MFU and peak memory, as far as they are logged."""

    line_interval_s: Positive = 10.0
    """The seconds between plain lines. The first and the last step always get a line."""

    def open(self, run: RunInfo) -> None:
        self._run = run
        self._latest: dict[str, float] = {}
        self._step = self._printed_step = run.first_step
        self._printed_at = -math.inf
        self._terminal = Terminal(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live: Live | None = None
        # rich's own check is not enough: FORCE_COLOR makes it true for log files too.
        is_terminal = sys.stdout.isatty() and self._terminal.is_interactive
        self._prints_lines = not is_terminal
        if is_terminal and not run.host_draws_progress:
            self._live = Live(
                console=self._terminal,
                get_renderable=self._bar,
                refresh_per_second=4,
                redirect_stderr=sys.stderr.isatty(),
            )
            streams = sys.stdout, sys.stderr
            self._live.start()
            self._terminal.show_cursor()  # Otherwise a killed job would leave it hidden.
            self._streams = list(zip(streams, (sys.stdout, sys.stderr), strict=True))
            for stream, proxy in self._streams:
                _redirect_logging(stream, proxy)

    def write(self, row: Row) -> None:
        self._latest = {**self._latest, **row.metrics}
        if any(key.startswith(("train/", "guard/")) for key in row.metrics):
            self._step = row.step
            if self._prints_lines and row.time - self._printed_at >= self.line_interval_s:
                self._printed_at = row.time
                self._print_progress()
        scores = [labelled(k, value) for k, value in row.metrics.items() if k.startswith("eval/")]
        if scores and not self._run.host_draws_progress:
            self._print("  ".join([f"step {row.step}", *scores]))

    def write_incident(self, incident: Incident) -> None:
        self._print(f"{incident.kind} at step {incident.step}: {incident.message}", "bold yellow")

    def close(self) -> None:
        live, self._live = self._live, None
        if live:
            while self._streams:
                _redirect_logging(*reversed(self._streams.pop()))
            live.stop()
        elif self._prints_lines and self._step != self._printed_step:
            self._print_progress()
        if self._run.clock.step > self._run.first_step and (verdict := self._run.verdict()):
            self._print(verdict)
        # Drop the objects that are tied to this process, so that the sink can be pickled.
        del self._terminal, self._run

    def _print_progress(self) -> None:
        self._printed_step = self._step
        self._print("  ".join([self._position(self._step), *self._figures(), *self._eta()]))

    def _print(self, line: str, style: str | None = None) -> None:
        if self._live:
            self._terminal.print(line, style=style)
        else:
            # One write, or the line could be split by what the training thread prints.
            sys.stdout.write(line + "\n")
            sys.stdout.flush()

    def _position(self, step: int) -> str:
        clock = self._run.clock
        return f"step {step}/{clock.total_steps}" if clock.total_steps else f"step {step}"

    def _figures(self) -> list[str]:
        latest = self._latest
        keys = headline_keys(latest) if self.keys is None else self.keys
        return [labelled(key, latest[key]) for key in keys if key in latest]

    def _eta(self) -> list[str]:
        return [labelled(_ETA, self._latest[_ETA])] if _ETA in self._latest else []

    def _bar(self) -> Table:
        clock = self._run.clock
        done = clock.progress
        bar = ProgressBar(
            total=None if done is None else 1.0, completed=done or 0.0, width=_BAR_WIDTH
        )
        percent = [] if done is None else [f"{done:.0%}"]
        figures = "  ".join([*percent, *self._eta(), *self._figures()])
        # One line: redrawing several would erase what others print in between.
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(self._position(clock.step), "bold"), bar, Text(self._fit(figures), no_wrap=True)
        )
        return line

    def _fit(self, figures: str) -> str:
        width = self._terminal.width - len(self._position(self._run.clock.step)) - _BAR_WIDTH - 3
        return figures if len(figures) <= width else figures[: max(width, 0)].rpartition("  ")[0]


def _redirect_logging(old: Any, new: Any) -> None:
    """Switch logging handlers to a new stream. They would otherwise write across the bar."""
    for logger in [logging.root, *logging.root.manager.loggerDict.copy().values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
