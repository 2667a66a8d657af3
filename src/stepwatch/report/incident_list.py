"""The incidents that a page shows for one run, and the markers above its curves."""

import json
from typing import Any, NamedTuple

from stepwatch.api.records import Incident
from stepwatch.report.anchors import incident_anchor
from stepwatch.report.buckets import Span
from stepwatch.report.charts import Chart, Charts, span_around
from stepwatch.report.curves import SAVES
from stepwatch.report.digest import Digest
from stepwatch.report.launches import Launch
from stepwatch.report.summary import Summary
from stepwatch.verdict.incidents import FINDING, MOST_SHOWN, cause_of, steps_of
from stepwatch.verdict.story import Story, story_of

_FEWEST_OF_A_RUN = 5
_MOST_EVIDENCE, _MOST_FIELDS, _MOST_SAVES = 4000, 30, 300


class Entry(NamedTuple):
    anchor: str
    incident: Incident
    story: Story
    evidence: list[tuple[str, str]]
    charts: list[Chart]
    span: Span
    is_redone: bool
    """Whether a later launch did these steps again, so that the main curves show other values."""

    @property
    def check(self) -> str:
        return cause_of(self.incident).removeprefix(FINDING)


def share_of(runs: int) -> int:
    """Return how many incidents, and how many launches, each of several runs may show."""
    return max(MOST_SHOWN // runs, _FEWEST_OF_A_RUN)


def entries(index: int, run: Summary, digest: Digest, charts: Charts, most: int) -> list[Entry]:
    """Return some incidents of each kind, the kills, and whatever the verdict points to."""
    verdict = run.verdict
    items = [*verdict.went_wrong, *verdict.did, *verdict.next]
    leads = [lead for item in items for lead in item.leads if isinstance(lead, Incident)]
    incidents = [*run.glance.incidents.shown(most), *run.glance.kills()[-most:], *leads]
    by_anchor = {incident_anchor(index, each): each for each in incidents}
    return [
        Entry(
            anchor,
            incident,
            story_of(incident),
            _evidence(incident),
            charts.add_around(index, incident, anchor),
            span_around(incident),
            digest.curves.rows.was_replaced(incident.step, incident.time),
        )
        for anchor, incident in sorted(by_anchor.items(), key=lambda e: (e[1].time, e[1].step))
    ]


def markers(
    index: int, digest: Digest, listed: list[Entry], launches: list[Launch]
) -> list[dict[str, Any]]:
    saves = digest.curves.curve(SAVES, Span(), _MOST_SAVES)
    found: list[dict[str, Any]] = [
        {"type": "save", "step": step, "text": "Checkpoint"}
        for step in saves.get("to", saves.get("x", []))
    ]
    found += [
        {"type": "restart", "step": start["step"], "text": "Restart", "to": f"launch-{index}-{n}"}
        for n, start, *_ in launches
        if n and start.get("end_step") != start["step"]
    ]
    found += [
        {
            "type": "incident",
            "step": incident.step,
            "last": max(steps_of(incident)),
            "text": story.title + f" ({incident.action})" * (incident.action != "none"),
            "to": anchor,
        }
        for anchor, incident, story, *_ in listed
    ]
    return [{"run": index, **each} for each in found]


def _evidence(incident: Incident) -> list[tuple[str, str]]:
    """Long values lose their start, because a traceback's end matters most."""
    fields, room = [], _MOST_EVIDENCE
    for key, value in list(incident.evidence.items())[:_MOST_FIELDS]:
        text = f"{value:.6g}" if isinstance(value, float) else value
        text = text if isinstance(text, str) else json.dumps(value, ensure_ascii=False)
        kept = max(room // 2, 100)
        fields.append((key[:100], text if len(text) <= kept else f"…{text[-kept:]}"))
        room -= min(len(text), kept)
    return fields
