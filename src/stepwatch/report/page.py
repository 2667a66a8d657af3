"""Writes the report: one self-contained HTML file."""

import html
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from rich.console import Console
from rich.progress import Progress

from stepwatch.api.metrics import EVAL_LOSS, eval_loss_key
from stepwatch.report import charts
from stepwatch.report.digest import Digest, rank_files
from stepwatch.run_folder import layout
from stepwatch.sinks.formatting import duration
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.files import atomic_write
from stepwatch.utils.secrets import scrubbed
from stepwatch.verdict.glance import Glance, labelled_figures, latest_values
from stepwatch.verdict.incidents import cause_of, title_of
from stepwatch.verdict.judge import judge
from stepwatch.verdict.text import by_reason

_MOST_EVIDENCE, _MOST_FIELDS = 6000, 30
_PARTS = {
    "compute": "Compute",
    "data": "Waiting for data",
    "stepwatch": "stepwatch",
    "evaluation": "Evaluation",
    "saving": "Saving",
    "redone": "Steps redone, undone or skipped",
    "other": "Start-up and other",
    "downtime": "Downtime",
}


class _Report(type(Path())):  # type: ignore[misc]
    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():  # Derived paths have this class too.
            return None
        page = html.escape(self.read_text("utf-8"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 80vh; border: 0"></iframe>'


def write_report(
    run_dirs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str] | None = None,
) -> Path:
    """Write what `stepwatch report` writes, and return its path. A notebook shows the page.

    Args:
        run_dirs: A run folder, or several to overlay.
        path: The file to write. By default, `report.html` in the first run folder.
    """
    folders = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    runs = [Glance(each) for each in folders]
    if not runs:
        raise StepwatchError("a report needs at least one run folder")
    out = Path(path or runs[0].folder / layout.REPORT)
    files = [
        path
        for run in runs
        for path in [run.folder / layout.METRICS, *rank_files(run.folder).values()]
        if path.exists()
    ]
    own = (layout.MANIFEST, layout.METRICS, layout.INCIDENTS)
    if out.name in own or out.is_dir():
        raise StepwatchError(f"the report cannot be written to {out}; name an .html file")
    terminal = Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Reading", total=sum(path.stat().st_size for path in files))
        digests = [Digest(run, lambda size: bar.advance(task, size)) for run in runs]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out, writer=os.getpid()) as staged:
            staged.write_bytes(_render(digests).encode(errors="replace"))
    except OSError as error:
        raise StepwatchError(
            f"cannot write {out}: {error.strerror}. Choose a file with -o."
        ) from None
    return _Report(out)


def _render(digests: Sequence[Digest]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stepwatch.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    filters: dict[str, Callable[..., Any]] = {
        "duration": duration,
        "moment": _moment,
        "by_reason": by_reason,
        "evidence": _evidence,
        "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
        "incident_title": lambda incident: title_of(cause_of(incident)),
    }
    environment.filters.update(filters)
    runs = [_view(digest, name) for digest, name in zip(digests, _names(digests), strict=True)]
    sections = charts.sections(digests)
    data = {
        "names": [run["name"] for run in runs],
        "main": charts.main_curves(digests),
        "marks": charts.marks(digests),
        "undone": [
            [index, restored, step]
            for index, digest in enumerate(digests)
            for restored, step, _ in digest.run.incidents.undone[-50:]
        ],
        "heat": [run["heat"] for run in runs],
        "sections": [section.charts for section in sections],
    }
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    return environment.get_template("report.html").render(
        runs=runs,
        sections=sections,
        data=data,
        parts=_PARTS,
        now=time.time(),
        plotly=Markup(plotly),
    )


def _view(digest: Digest, name: str) -> dict[str, Any]:
    run, spent = digest.run, digest.spent
    values = latest_values(run)
    if key := eval_loss_key(digest.series):  # It may be older than the rows in `Glance`.
        step, value = digest.series[key].latest
        if not run.incidents.has_undone_evaluation(step):
            values[EVAL_LOSS] = value
    figures = labelled_figures(values)
    if spent:
        figures |= {"Wall time": duration(spent.total_s), "Goodput": f"{spent.goodput:.1%}"}
    return {
        "name": name,
        "glance": run,
        "verdict": judge(run),
        "figures": figures,
        "spent": spent,
        "heat": charts.heat_map(digest.layers),
        "incidents": run.incidents.shown(),
        "config": scrubbed(run.manifest.get("config")),
        "left_out": sorted(digest.left_out),
    }


def _names(digests: Sequence[Digest]) -> list[str]:
    """Return a unique label for each run. Runs that share a name are labelled by their folders."""
    counts = Counter(digest.run.name for digest in digests)
    names = [
        each.run.name if counts[each.run.name] == 1 else each.run.folder.resolve().name
        for each in digests
    ]
    return names if len(set(names)) == len(names) else [str(each.run.folder) for each in digests]


def _moment(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
    except (OverflowError, ValueError, OSError):
        return "an unknown time"


def _evidence(evidence: dict[str, Any]) -> list[tuple[str, str]]:
    """Format the evidence. Long values lose their start, because a traceback's end matters most."""
    fields, room = [], _MOST_EVIDENCE
    for key, value in list(evidence.items())[:_MOST_FIELDS]:
        text = f"{value:.6g}" if isinstance(value, float) else value
        text = text if isinstance(text, str) else json.dumps(value, ensure_ascii=False)
        kept = max(room, 100)
        fields.append((key[:100], text if len(text) <= kept else f"…{text[-kept:]}"))
        room -= len(text)
    return fields
