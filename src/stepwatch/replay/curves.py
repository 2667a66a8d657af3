"""Turns the log of a past run into one curve."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.api.metrics import reward_key
from stepwatch.api.update import is_nonfinite
from stepwatch.replay import series
from stepwatch.replay.alarms import Point
from stepwatch.replay.columns import Columns, choose, matches, no_column, snake, split_run
from stepwatch.replay.formats import read_log
from stepwatch.replay.log import Log, Row
from stepwatch.replay.numbers import decimal_mark, parse_number
from stepwatch.utils.errors import ConfigError

_STAGE_COLUMNS = ("mode", "split", "phase", "stage")
_EVALUATIONS = ("val", "valid", "validation", "eval", "dev")
_MMCV_RESOLUTION = 1e-5


class Curve(NamedTuple):
    points: list[Point]
    """In step order."""
    columns: Columns
    """The names of the columns or keys that were read."""
    names: list[str]
    """The names of all metrics in the log."""
    notes: list[str]
    """What the reader had to assume."""


def read_curve(
    path: Path, chosen: Columns, *, pattern: str | None = None, run: str | None = None
) -> Curve:
    try:
        log = read_log(path, chosen, pattern)
        if run is not None and (of_run := series.only_run(log, run)):
            log, run = of_run, None
        return _Reader(log, chosen).curve(run)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


class _Reader:
    def __init__(self, log: Log, chosen: Columns) -> None:
        self._log = log
        self._notes: list[str] = []
        loss = choose("loss", log.names, chosen.loss)
        if loss is None:
            raise no_column("loss", log.names)
        series.refuse_several_runs(log, loss)
        # A run's name never picks a column, and all columns come from one run.
        names = {k: n for k, n in log.names.items() if split_run(k)[0] in ("", split_run(loss)[0])}
        self._metrics = {split_run(name)[1]: name for name in names}
        beside_loss = {
            k for row in log.rows if row.values.get(loss) is not None for k in row.values
        }
        steps = {k: n for k, n in names.items() if k in beside_loss or log.delimiter}
        self._rates = matches("rate", names, chosen.rate)
        self._columns = Columns(
            choose("step", steps, chosen.step),
            loss,
            choose("grad_norm", names, chosen.grad_norm),
            choose("rate", names, chosen.rate) if chosen.rate else next(iter(self._rates), None),
            self._choose_evaluation(names, chosen.eval_loss),
        )
        self._other_steps = [] if chosen.step else matches("step", names, None)
        self._epoch = next((name for name in names if snake(name) == "epoch"), None)
        self._stage = next((name for name in names if snake(name) in _STAGE_COLUMNS), None)
        self._reward = self._metrics.get(reward_key(self._metrics) or "")
        cells = (row.values.get(name) for row in log.rows for name in self._columns[1:3] if name)
        texts = (each for each in cells if isinstance(each, str))
        self._mark = decimal_mark(texts, log.delimiter) if log.delimiter else "."

    def curve(self, start: str | None) -> Curve:
        found = [(row, point) for row in self._log.rows if (point := self._point(row))]
        if all(point.loss is None for _, point in found):
            raise ConfigError(f"no step has a value for {self._columns.loss!r}")
        epochs = [self._optional(row, self._epoch) for row, _ in found]
        points = self._with_steps(found, epochs)
        if self._columns.step and (whole := series.unrolled(points, epochs)):
            points = whole
            self._notes.append("The step starts again in each epoch, so it is counted through.")
        points = series.in_order(
            points, start, repeats_steps=self._log.repeats_steps, notes=self._notes
        )
        points = series.with_evaluations_by_step(points, self._notes)
        rates = {each.rate for each in points if each.rate}
        if rates and min(rates) == _MMCV_RESOLUTION and all(round(r, 5) == r for r in rates):
            points = [each._replace(rate=each.rate or None) for each in points]  # 0 is rounded.
        columns = self._columns
        if all(point.grad_norm is None for point in points):
            columns = columns._replace(grad_norm=None)
        return Curve(points, columns, list(self._metrics), self._notes)

    def _choose_evaluation(self, names: dict[str, int], chosen: str | None) -> str | None:
        try:
            return choose("eval_loss", names, chosen)
        except ConfigError as error:
            if chosen:
                raise
            self._notes.append(f"No evaluation loss is read: {error}")
            return None

    def _point(self, row: Row) -> Point | None:
        columns = self._columns
        loss, norm = self._number(row, columns.loss), self._number(row, columns.grad_norm)
        score = self._optional(row, columns.eval_loss)
        stage = str(row.values.get(self._stage or "", "")).lower()
        if stage in (*_EVALUATIONS, "test"):
            loss, norm, score = None, None, loss if score is None and stage != "test" else score
        if self._optional(row, "grad/overflow") and is_nonfinite(norm):
            norm = None  # An ordinary fp16 overflow, which the scaler handles.
        # A rate that is printed as 0.0000 has been rounded.
        names = [k for k in self._rates if not re.fullmatch(r"0[.,]00+", str(row.values.get(k)))]
        rates = [rate for name in names if (rate := self._optional(row, name)) is not None]
        point = Point(
            0,
            loss,
            norm,
            max(rates, default=None),
            self._optional(row, "guard/rollbacks"),
            score,
            self._optional(row, self._reward),
        )
        return point if any(each is not None for each in point[1:]) else None

    def _with_steps(
        self, found: list[tuple[Row, Point]], epochs: list[float | None]
    ) -> list[Point]:
        """A row without a step and without a loss, as an evaluation's, joins the last step."""
        column = self._columns.step
        if column is None:
            known = [e for e, (_, p) in zip(epochs, found, strict=True) if p.loss is not None]
            is_by_epoch = len(set(known)) == len(known) and all(
                each is not None and each.is_integer() for each in known
            )
            column = self._epoch if is_by_epoch else None
            unit = "epochs" if is_by_epoch else "the logged losses"
            self._notes.append(f"The log has no steps, so {unit} are counted in their place.")
        points, step = [], 0
        for row, point in found:
            own = self._number(row, column) if column else None
            if point.loss is None:
                others = (self._optional(row, name) for name in self._other_steps)
                own = next((each for each in (own, *others) if each is not None), None)
            if own is not None and own.is_integer():
                step = int(own)
            elif column is None:
                step += point.loss is not None
            elif own is None and not self._log.delimiter:
                point = point._replace(loss=None, grad_norm=None)  # A summary or an average.
            elif point.loss is not None or point.grad_norm is not None:
                shown = row.values.get(column, "")
                raise ConfigError(f"{row.place}: the step {shown!r} is not a whole number")
            points.append(point._replace(step=step))
        return points

    def _number(self, row: Row, name: str | None) -> float | None:
        value: Any = row.values.get(name) if name else None
        try:
            if isinstance(value, str):
                return parse_number(value, self._mark)
            return None if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            mark = f" with {self._mark!r} as its decimal mark" * bool(self._log.delimiter)
            raise ConfigError(
                f"{row.place}: {name!r} is {value!r}, which is not a number{mark}"
            ) from None

    def _optional(self, row: Row, name: str | None) -> float | None:
        with contextlib.suppress(ConfigError):
            return self._number(row, name)
        return None
