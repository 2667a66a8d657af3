"""Renders the pages. The file and the served page are the same, from the same templates."""

import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from stepwatch.report import incident_list
from stepwatch.report.anchors import anchor, incident_anchor
from stepwatch.report.buckets import MOST_KEYS
from stepwatch.report.charts import Charts
from stepwatch.report.digest import MOST_RANKS, Digest
from stepwatch.report.launches import launches_of
from stepwatch.report.summary import Summary, summary_of
from stepwatch.report.sweep import sweep_of
from stepwatch.sinks.formatting import duration, moment
from stepwatch.utils.secrets import scrubbed
from stepwatch.verdict.text import by_reason

TITLE_END = " · stepwatch</title>"
"""Every report has this, in all releases."""

_PARTS = ("notice", "verdict", "time", "incidents", "launches")
_TIME_PARTS = {
    "compute": "Compute",
    "data": "Waiting for data",
    "stepwatch": "stepwatch",
    "evaluation": "Evaluation",
    "saving": "Saving",
    "redone": "Steps redone, undone or skipped",
    "other": "Start-up and other",
    "downtime": "Downtime",
}


class Page:
    """The report on one run or several, as of now."""

    def __init__(self, digests: Sequence[Digest], names: Sequence[str], *, is_served: bool) -> None:
        self._digests, self._is_served = digests, is_served
        self._runs = [summary_of(n, e.run, e) for n, e in zip(names, digests, strict=True)]
        self.charts = Charts(digests)
        most = incident_list.share_of(len(digests))
        self._launches = [launches_of(each.run, most) for each in digests]
        self._incidents = [
            incident_list.entries(index, run, digests[index], self.charts, most)
            for index, run in enumerate(self._runs)
        ]

    def parts(self) -> dict[str, str]:
        """Return the HTML of each part that changes as a run goes on."""
        unread = sum(each.unread_bytes for each in self._digests)
        read = sum(each.read_bytes for each in self._digests)
        context = {
            "runs": self._runs,
            "digests": self._digests,
            "incidents": self._incidents,
            "launches": self._launches,
            "sweep": sweep_of(self._runs) if len(self._runs) > 1 else None,
            "read_share": read / (read + unread) if unread else None,
            "is_served": self._is_served,
            "now": time.time(),
        }
        return {name: _render(f"parts/{name}.html", context) for name in _PARTS}

    def data(self, lines: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the page's script draws, with the lines of some of the charts."""
        runs = [
            {
                "name": run.name,
                "id": str(run.glance.manifest.get("run_id")),
                "first": run.glance.first_step,
                "last": max(run.glance.step, digest.curves.rows.last_step),
                "undone": [each[:2] for each in run.glance.incidents.undone[-50:]],
            }
            for run, digest in zip(self._runs, self._digests, strict=True)
        ]
        by_run = enumerate(zip(self._digests, self._incidents, self._launches, strict=True))
        markers = [marker for i, each in by_run for marker in incident_list.markers(i, *each)]
        return {
            "title": self._title(),
            "runs": runs,
            "markers": markers,
            "omits_incidents": any(
                run.glance.incidents.count > len(listed)
                for run, listed in zip(self._runs, self._incidents, strict=True)
            ),
            **self.charts.catalogue(),
            "lines": lines,
            "is_reading": any(each.unread_bytes for each in self._digests),
        }

    def html(self) -> str:
        context = {
            "title": self._title(),
            "parts": {name: Markup(text) for name, text in self.parts().items()},
            "data": self.data({} if self._is_served else self.charts.all_lines()),
            "is_served": self._is_served,
            "now": time.time(),
        }
        return _render("report.html", context | {"plotly": None if self._is_served else plotly()})

    def _title(self) -> str:
        first, count = self._runs[0], len(self._runs)
        return f"{first.name[:100]}: {first.verdict.health}" if count == 1 else f"{count} runs"


def list_parts(runs: Sequence[Summary], unreadable: Mapping[str, str]) -> dict[str, str]:
    context = {"runs": runs, "sweep": sweep_of(runs), "unreadable": unreadable}
    return {"runs": _render("parts/runs.html", context)}


def list_html(parts: Mapping[str, str]) -> str:
    context = {"title": "Runs", "runs": Markup(parts["runs"]), "now": time.time()}
    return _render("list.html", context | {"is_served": True})


@functools.cache
def plotly() -> Markup:
    return Markup(
        resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    )


def _render(template: str, context: Mapping[str, Any]) -> str:
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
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
        "moment": moment,
        "by_reason": by_reason,
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "pretty": lambda value: json.dumps(scrubbed(value), indent=2, ensure_ascii=False),
    }
    environment.filters.update(filters)
    environment.globals.update(
        anchor=anchor,
        query=lambda runs: urlencode([("run", each.name) for each in runs]),
        incident_anchor=incident_anchor,
        time_parts=_TIME_PARTS,
        most={"keys": MOST_KEYS, "ranks": MOST_RANKS},
    )
    return environment
