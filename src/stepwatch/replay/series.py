"""Finds one series in a log that may hold several runs, ranks or restarts."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from stepwatch.replay.alarms import Point
from stepwatch.replay.columns import snake, split_run
from stepwatch.replay.log import Log, log_of
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.messages import counted, some

_SERIES_COLUMNS = (
    *("run", "run_name", "run_id", "run_uuid", "experiment", "trial", "trial_id"),
    *("fold", "seed", "rank", "name", "model"),
)


def only_run(log: Log, run: str) -> Log | None:
    """Return the rows or columns of that run, or `None` if the log names no runs."""
    known: dict[str, str | None] = {split_run(name)[0]: None for name in log.names}
    known.pop("", None)
    for column in _series_columns(log):
        known |= {str(row.values[column]): column for row in log.rows if column in row.values}
    if run not in known:
        if len(known) > 1:
            raise ConfigError(unknown("run", run, known))
        return None
    if by := known[run]:
        rows = [row for row in log.rows if str(row.values.get(by)) == run]
        return log_of(rows, delimiter=log.delimiter, repeats_steps=log.repeats_steps)
    names = {k: count for k, count in log.names.items() if split_run(k)[0] in ("", run)}
    return log._replace(names=names)


def refuse_several_runs(log: Log, loss: str) -> None:
    rows = [row.values for row in log.rows if row.values.get(loss) not in ("", None)]
    for column in _series_columns(log):
        runs = list(dict.fromkeys(str(row[column]) for row in rows if column in row))
        if 1 < len(runs) < len(rows):  # A column that differs in every row names no run.
            raise ConfigError(
                f"the log has {len(runs)} series, by {column!r}: {some(runs, 10)}. "
                "Choose one with --run."
            )


def _series_columns(log: Log) -> list[str]:
    return [name for kind in _SERIES_COLUMNS for name in log.names if snake(name) == kind]


def unrolled(points: list[Point], epochs: Sequence[float | None]) -> list[Point] | None:
    """Count the steps through the whole run. Return `None` if they do not restart each epoch."""
    known = [(e, p.step) for p, e in zip(points, epochs, strict=True) if p.loss is not None]
    pairs = [(epoch, step) for epoch, step in known if epoch is not None and epoch.is_integer()]
    restarts = any(b[0] > a[0] and b[1] < a[1] for a, b in itertools.pairwise(pairs))
    if len(pairs) < len(known) or not restarts:
        return None
    steps, first = [step for _, step in pairs], min(min(epoch for epoch, _ in pairs), 1)
    length, offset, result = max(steps) + (min(steps) == 0), 0, []
    for point, epoch in zip(points, epochs, strict=True):
        offset = offset if epoch is None else int(epoch - first) * length
        result.append(point._replace(step=point.step + offset))
    return result


def in_order(
    points: Sequence[Point], start: str | None, *, repeats_steps: bool, notes: list[str]
) -> list[Point]:
    """Merge each step's values. Where the step goes back, the later values replace the earlier."""
    losses = [(each.step, repr(each.loss)) for each in points if each.loss is not None]
    by_step = defaultdict(set)
    for step, loss in losses:
        by_step[step].add(loss)
    clashes = sum(len(each) > 1 for each in by_step.values())
    pairs = list(itertools.pairwise(losses))
    backs = sum(b[0] < a[0] for a, b in pairs)
    is_shuffled = backs >= max(2, len(pairs) / 4)
    twice = sum(a[0] == b[0] and a != b for a, b in pairs)
    if (twice >= max(3, len(by_step) / 2) and not repeats_steps) or (is_shuffled and clashes > 2):
        raise ConfigError(
            f"{counted(clashes, 'step')} have several losses, as if runs or ranks shared the log. "
            "Pick one's lines with --pattern, or name a finer step with --step."
        )
    launches = [list(points)] if is_shuffled else _launches(points)
    lowest = min(by_step, default=0)
    runs: list[list[list[Point]]] = []
    for launch in launches:
        if not runs or _first_step(launch) <= max(lowest, 1):
            runs.append([])
        runs[-1].append(launch)
    numbers = [str(number) for number in range(1, len(runs) + 1)]
    if start is not None and start not in numbers:
        raise ConfigError(unknown("run", start, numbers))
    if len(runs) > 1:
        notes.append(
            f"The log starts from the beginning {len(runs)} times. This is start "
            f"{start or len(runs)}; --run with a number chooses another."
        )
    chosen = runs[int(start or len(runs)) - 1] if runs else []
    if len(chosen) > 1:
        steps = some([f"{_first_step(launch):,}" for launch in chosen[1:]])
        notes.append(f"The log goes back to step {steps}, as in a resume. The later values count.")
    elif twice and not repeats_steps:
        notes.append(f"The later value counts for {counted(twice, 'step')} with two losses.")
    return _merged(chosen)


def with_evaluations_by_step(points: list[Point], notes: list[str]) -> list[Point]:
    """Spread evaluations over the run if they were logged by epoch, beside a loss by step."""
    scores = [each for each in points if each.eval_loss is not None]
    steps, last = [each.step for each in scores], points[-1].step
    is_counted = steps[:1] in ([0], [1]) and steps == list(range(steps[0], steps[-1] + 1))
    if not is_counted or len(steps) < 3 or last < 5 * len(steps):
        return points
    notes.append("The evaluations seem to be numbered by epoch, so they are spread over the steps.")
    moved = [
        Point(round(last * count / len(scores)), None, None, eval_loss=each.eval_loss)
        for count, each in enumerate(scores, start=1)
    ]
    return _merged([[*(each._replace(eval_loss=None) for each in points), *moved]])


def _launches(points: Sequence[Point]) -> list[list[Point]]:
    """Split where the step of the loss goes back. Other values may come in blocks of their own."""
    launches: list[list[Point]] = [[]]
    latest = -1
    for point in points:
        if point.loss is not None:
            if point.step < latest:
                launches.append([])
            latest = point.step
        launches[-1].append(point)
    return launches


def _first_step(launch: Sequence[Point]) -> int:
    return next((each.step for each in launch if each.loss is not None), 0)


def _merged(launches: Sequence[Sequence[Point]]) -> list[Point]:
    merged: dict[int, Point] = {}
    for launch in launches:
        merged = {step: each for step, each in merged.items() if step < _first_step(launch)}
        for point in launch:
            pairs = zip(merged.get(point.step, point), point, strict=True)
            merged[point.step] = Point._make(old if new is None else new for old, new in pairs)
    return [merged[step] for step in sorted(merged)]
