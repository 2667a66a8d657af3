"""The table of several runs: the settings that differ, the results, and the best run."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepwatch.report.summary import Summary, final_loss
from stepwatch.utils.secrets import scrubbed
from stepwatch.verdict.figures import Figure
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import HEALTHS

FINAL_LOSS, EVALUATION_LOSS = "Final loss", "Evaluation loss"
_MOST_CHARACTERS = 60
_FLAG = re.compile(r"--?[A-Za-z]")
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
    figures = [_results(run) for run in runs]
    labels = dict.fromkeys([FINAL_LOSS, EVALUATION_LOSS, *(e for each in figures for e in each)])
    results = [
        Column(label, [_figure_cell(each.get(label)) for each in figures])
        for label in labels
        if any(label in each for each in figures)
    ]
    losses = [each for each in results if each.title in (FINAL_LOSS, EVALUATION_LOSS)]
    steps = Column("Step", [Cell(f"{run.glance.step:,}", run.glance.step) for run in runs])
    columns = [steps, *losses, *_settings_that_differ(runs), *results[len(losses) :]]
    healths = [HEALTHS.index(run.verdict.health) for run in runs]
    return Sweep(healths, columns, *_best(runs, losses))


def _results(run: Summary) -> dict[str, Figure]:
    """The last step's loss is mostly noise, so a smoothed one takes its place."""
    figures = {label: each for label, each in run.figures.items() if label != "Loss"}
    if (loss := final_loss(run.glance)) is not None:
        figures[FINAL_LOSS] = Figure(f"{loss:.4g}", loss)
    return figures


def _figure_cell(figure: Figure | None) -> Cell:
    if figure is None:
        return Cell()
    return Cell(figure.text, figure.value if math.isfinite(figure.value) else None)


def _best(runs: Sequence[Summary], losses: list[Column]) -> tuple[int | None, str]:
    if len(runs) < 2:
        return None, ""
    if not all(run.glance.is_supervised for run in runs):
        return None, "No run is marked as best: in some of them, the loss is no measure."
    fit = [i for i, run in enumerate(runs) if run.verdict.health != "failed" and run.glance.tail]
    for column in reversed(losses):
        values = {i: value for i in fit if (value := column.cells[i].value) is not None}
        if values and len(values) == len(fit):
            why = f"The best run has the lowest {column.title.lower()}"
            why += " of those that have not failed." if len(fit) < len(runs) else "."
            if len({runs[index].glance.step for index in fit}) > 1:
                why += " The runs are at different steps."
            return min(values, key=values.__getitem__), why
    return None, "No run is marked as best: all have failed, or they have no loss in common."


def _settings_that_differ(runs: Sequence[Summary]) -> Iterator[Column]:
    settings = [_settings(run.glance) for run in runs]
    shown: list[list[Cell]] = []
    for name in dict.fromkeys(name for each in settings for name in each):
        cells = [_setting_cell(each[name]) if name in each else Cell() for each in settings]
        is_place = all(
            _names_the_run(each.get(name), run.glance)
            for each, run in zip(settings, runs, strict=True)
        )
        # A flag often only repeats a setting that the optimizer or the trainer has told.
        is_repeat = name.startswith("-") and cells in shown
        if len(set(cells)) > 1 and not is_place and not is_repeat:
            shown.append(cells)
            yield Column(
                name.removeprefix("args/")[:_MOST_CHARACTERS], _short(cells), is_setting=True
            )


def _settings(run: Glance) -> dict[str, Any]:
    recorded, config = (run.manifest.get(key) for key in ("settings", "config"))
    settings = dict(recorded) if isinstance(recorded, dict) else {}
    command = settings.pop("command", None)
    for name in _FINGERPRINTS:
        if isinstance(settings.get(name), str):
            settings[name] = f"#{settings[name][:6]}"
    callbacks = config.get("callbacks") if isinstance(config, dict) else None
    for entry in callbacks if isinstance(callbacks, list) else ():
        for name, arguments in entry.items() if isinstance(entry, dict) else ():
            settings[name] = dict(arguments) if isinstance(arguments, dict) and arguments else "on"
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
