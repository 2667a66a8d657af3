"""The table of several runs: the settings that differ, the results, and the best run."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepwatch.report.ranking import EVALUATION_LOSS, FINAL_LOSS, best_run, shown_scores
from stepwatch.report.summary import Summary, final_loss
from stepwatch.utils.secrets import scrubbed
from stepwatch.verdict.figures import Figure
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import HEALTHS

_MOST_CHARACTERS = 60
_FLAG = re.compile(r"--?[A-Za-z]")
_GROUP = re.compile(r"/group\d+$")
_FINGERPRINTS = ("model", "data")


class Cell(NamedTuple):
    text: str = ""
    value: float | None = None
    """What it is sorted by, if it is a finite number."""


class Column(NamedTuple):
    title: str
    cells: list[Cell]
    is_setting: bool = False

    @property
    def is_numeric(self) -> bool:
        return any(cell.value is not None for cell in self.cells)


class Sweep(NamedTuple):
    healths: list[int]
    """Each run's rank from healthy to failed, to sort by."""
    columns: list[Column]
    best: int | None
    why_best: str


def sweep_of(runs: Sequence[Summary]) -> Sweep:
    scores = shown_scores(runs)
    figures = [_results(run, scores) for run in runs]
    main = [FINAL_LOSS, EVALUATION_LOSS, *scores]
    present = dict.fromkeys(label for each in figures for label in each)
    first = [_result_column(label, figures) for label in main if label in present]
    last = [_result_column(label, figures) for label in present if label not in main]
    steps = Column("Step", [Cell(f"{run.glance.step:,}", run.glance.step) for run in runs])
    # What the sweep varies has the most values, and should not need scrolling.
    settings = sorted(_settings_that_differ(runs), key=lambda each: -len(set(each.cells)))
    columns = [steps, *first, *settings, *last]
    healths = [HEALTHS.index(run.verdict.health) for run in runs]
    values = [{label: figure.value for label, figure in each.items()} for each in figures]
    return Sweep(healths, columns, *best_run(runs, values, scores))


def _results(run: Summary, scores: Sequence[str]) -> dict[str, Figure]:
    """The last step's loss is mostly noise, so a smoothed one takes its place."""
    figures = {label: each for label, each in run.figures.items() if label != "Loss"}
    if (loss := final_loss(run.glance)) is not None:
        figures[FINAL_LOSS] = Figure(f"{loss:.4g}", loss)
    latest = run.glance.scores()
    return figures | {k: Figure(f"{latest[k]:.4g}", latest[k]) for k in scores if k in latest}


def _result_column(label: str, figures: Sequence[Mapping[str, Figure]]) -> Column:
    return Column(label[:_MOST_CHARACTERS], [_figure_cell(each.get(label)) for each in figures])


def _figure_cell(figure: Figure | None) -> Cell:
    if figure is None:
        return Cell()
    return Cell(figure.text, figure.value if math.isfinite(figure.value) else None)


def _settings_that_differ(runs: Sequence[Summary]) -> Iterator[Column]:
    recorded = [_recorded(run.glance) for run in runs]
    chosen = [_chosen(run.glance) for run in runs]
    settings = [one | other for one, other in zip(recorded, chosen, strict=True)]
    shown: list[list[Cell]] = []
    for name in dict.fromkeys(name for each in settings for name in each):
        cells = [_setting_cell(each[name]) if name in each else Cell() for each in settings]
        is_place = all(
            _names_the_run(each.get(name), run.glance)
            for each, run in zip(settings, runs, strict=True)
        )
        # A flag often only repeats a setting that the optimizer or the trainer has told.
        is_repeat = name.startswith("-") and cells in shown
        # A run that lacks a flag or a callback differs by that, but another optimizer just has
        # other arguments.
        is_chosen = any(name in each for each in chosen)
        known = {e for e, own in zip(cells, settings, strict=True) if is_chosen or name in own}
        if len(known) > 1 and not is_place and not is_repeat:
            shown.append(cells)
            yield Column(
                name.removeprefix("args/")[:_MOST_CHARACTERS], _short(cells), is_setting=True
            )


def _recorded(run: Glance) -> dict[str, Any]:
    """Return the settings, with those of all parameter groups under one name."""
    settings, by_group = {}, defaultdict(list)
    for name, value in scrubbed(run.settings).items():
        if group := _GROUP.search(name):
            by_group[name[: group.start()]].append(value)
        elif name != "command":
            is_fingerprint = name in _FINGERPRINTS and isinstance(value, str)
            settings[name] = f"#{value[:6]}" if is_fingerprint else value
    for name, values in by_group.items():
        texts = dict.fromkeys(_setting_cell(each).text for each in values)
        settings[name] = values[0] if len(texts) == 1 else ", ".join(texts)
    return dict(_flattened(settings))


def _chosen(run: Glance) -> dict[str, Any]:
    """Return the callbacks' arguments and the command line's flags."""
    settings: dict[str, Any] = {name: arguments or "on" for name, arguments in run.callbacks()}
    command = run.settings.get("command")
    flags = _flags(list(map(str, command))) if isinstance(command, list) else {}
    return dict(_flattened(scrubbed(settings | flags)))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _flags(command: list[str]) -> dict[str, str]:
    """Read `--name value`, `--name=value` and `name=value`. Other words are the command's own."""
    flags: dict[str, list[str]] = {"command": []}
    name = "command"
    for word in command:
        key, is_assigned, value = word.partition("=")
        if is_assigned and (flags[name] or name == "command" or _FLAG.match(word)):
            flags[key if _FLAG.match(word) else f"--{key}"] = [value]
            name = "command"
        elif _FLAG.match(word):
            flags[name := word] = []
        else:
            flags[name].append(word)
    return {name: " ".join(words) or "on" for name, words in flags.items()}


def _names_the_run(value: Any, run: Glance) -> bool:
    """Such as an output folder, which differs for every run and tells nothing."""
    if not isinstance(value, str):
        return False
    parts = value.split("/")
    return value == run.name or (len(parts) > 1 and run.folder.resolve().name in parts)


def _short(cells: list[Cell]) -> list[Cell]:
    """Four digits, if they tell the values apart."""
    short = [
        each._replace(text=f"{each.value:.4g}") if each.value and each.value % 1 else each
        for each in cells
    ]
    return short if len({each.text for each in short}) == len(set(cells)) else cells


def _setting_cell(value: Any) -> Cell:
    try:
        amount = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        amount = math.nan
    if math.isfinite(amount):
        return Cell(f"{amount:.12g}", amount)
    return Cell(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
