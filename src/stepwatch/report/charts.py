"""Which charts a page has, in which sections, and the lines of each."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.api.metrics import eval_loss_key
from stepwatch.api.records import Incident
from stepwatch.report.anchors import anchor
from stepwatch.report.buckets import Buckets, Span
from stepwatch.report.curves import BUCKETS, LOSS, MAIN_BUCKETS, NORM, RATE
from stepwatch.report.digest import MOST_RANKS, Digest
from stepwatch.report.heat_map import LAYER, heat_map
from stepwatch.verdict.incidents import steps_of

MAIN, HEAT, AROUND = "main", "heat", "around"
_OWN = "Your metrics"
_LAYERS = "Gradient norm of each parameter"
_RANKS = "Ranks side by side"
_SECTIONS = {
    "Throughput": (
        "speed/tokens_per_s",
        "speed/samples_per_s",
        "speed/mfu",
        "speed/step_s",
        "speed/data_wait_s",
    ),
    "Evaluation": ("eval/",),
    "Memory": ("memory/rss", "memory/allocated", "memory/peak_allocated", "memory/reserved"),
    "Compression": (
        "compression",
        "sparsity/",
        "distill/",
        "svd_layers",
        "low_rank/",
        "layer_rank/",
    ),
    "GPU": ("gpu/",),
    "Inside the model": (
        *("activation_", "local_", "device_local_", "adam_", "weight_norm", "update_ratio"),
        *("stable_rank", "max_eigenvalue", "weight_"),
    ),
    _LAYERS: (LAYER,),
    _RANKS: (),
    _OWN: (),
    "Other metrics": (
        *("train/samples", "train/tokens", "grad/", "lr/", "guard/", "speed/", "time/", "memory/"),
        *("stepwatch/", "quant_start_epoch"),
    ),
}
_FOLDED = ("Inside the model", _LAYERS, "Other metrics")
_RANK_KEY = re.compile(r"rank(\d{1,9})/(.+)")
_MOST_CHARACTERS = 200
_AROUND_STEPS = 50

# A bucket takes up to 50 bytes, so these keep a file under 15 MB. Of that, plotly.js takes 5.
_MAIN_IN_A_FILE, _OTHERS_IN_A_FILE, _HEAT_COLUMNS_IN_A_FILE = 40_000, 80_000, 1280
_LAYER_SHARE = 1 / 8
_HEAT_COLUMNS = 160


class Source(NamedTuple):
    """Where a line comes from."""

    run: int
    key: str
    name: str = ""
    """What tells it from the run's other lines in the chart."""
    rank: int = 0
    """The rank whose file has it."""


@dataclass
class Chart:
    id: str
    title: str
    section: str
    sources: list[Source] = field(default_factory=list)
    run: int | None = None
    """Set if it shows one run alone."""
    around: Incident | None = None


class Charts:
    def __init__(self, digests: Sequence[Digest]) -> None:
        self._digests = digests
        self._keys = [each.curves.names() for each in digests]
        self._main = self._panels()
        self.by_id = {each.id: each for each in [*self._main, *self._heat(), *self._metrics()]}
        self._exact: dict[int, Buckets] = {}

    def add_around(self, run: int, incident: Incident, its_anchor: str) -> list[Chart]:
        """Add the main curves around an incident, and return them."""
        added = [
            Chart(f"{its_anchor}-{panel.id}", panel.title, AROUND, sources, run, incident)
            for panel in self._main
            if (sources := [each for each in panel.sources if each.run == run])
        ]
        self.by_id |= {each.id: each for each in added}
        return added

    def catalogue(self) -> dict[str, Any]:
        sections = [{"title": title, "is_folded": title in _FOLDED} for title in _SECTIONS]
        return {"sections": sections, "charts": list(map(_described, self.by_id.values()))}

    def all_lines(self) -> dict[str, Any]:
        """Return the data of every chart, thinned as far as a file of bounded size needs."""
        shares: dict[str, float] = defaultdict(float)
        for chart in self.by_id.values():
            shares[chart.section] += len(chart.sources)
        others = sum(shares[each] for each in _SECTIONS) - shares[_LAYERS] * (1 - _LAYER_SHARE)
        most = dict.fromkeys(_SECTIONS, _OTHERS_IN_A_FILE / max(others, 1))
        most[_LAYERS] *= _LAYER_SHARE
        most[MAIN] = min(_MAIN_IN_A_FILE / max(shares[MAIN], 1), MAIN_BUCKETS)
        most[HEAT] = min(_HEAT_COLUMNS_IN_A_FILE / len(self._digests), _HEAT_COLUMNS)
        return {
            id: self._lines(chart, Span(), max(int(most.get(chart.section, 0)), 2))
            for id, chart in self.by_id.items()
        }

    def lines(self, ids: Iterable[str], span: Span) -> dict[str, Any]:
        """Return the data of some charts, in as much detail as a screen shows."""
        most = {MAIN: 2 * BUCKETS, HEAT: _HEAT_COLUMNS}
        if span == Span():
            most |= {MAIN: BUCKETS, **dict.fromkeys(_SECTIONS, BUCKETS // 2)}
        charts = (self.by_id[id] for id in ids if id in self.by_id)
        return {e.id: self._lines(e, span, most.get(e.section, BUCKETS)) for e in charts}

    def _lines(self, chart: Chart, span: Span, most: int) -> Any:
        if chart.section == HEAT:
            return heat_map(self._digests[chart.run or 0].curves, span, most)
        lines = []
        for run, key, name, rank in chart.sources:
            curves = self._digests[run].ranks[rank]
            if incident := chart.around:
                if id(incident) not in self._exact:
                    self._exact[id(incident)] = curves.exact(span_around(incident), incident.time)
                curve = self._exact[id(incident)].curve(key, Span(), BUCKETS)
            else:
                curve = curves.curve(key, span, most)
            lines.append({"run": run, "name": name, **curve})
        return lines

    def _panels(self) -> list[Chart]:
        titles = {"loss": "Loss", "norm": "Gradient norm", "rate": "Learning rate"}
        loss, norm, rate = panels = [Chart(id, title, MAIN) for id, title in titles.items()]
        for run, keys in enumerate(self._keys):
            if LOSS in keys:
                loss.sources.append(Source(run, LOSS, LOSS))
            if key := eval_loss_key(keys):
                loss.sources.append(Source(run, key, key))
            if NORM in keys:
                norm.sources.append(Source(run, NORM, NORM))
            groups = sorted(int(found[1]) for key in keys if (found := RATE.fullmatch(key)))
            rate.sources += [Source(run, f"lr/group{each}", f"group {each}") for each in groups]
        return [each for each in panels if each.sources]

    def _heat(self) -> Iterator[Chart]:
        for run, keys in enumerate(self._keys):
            if any(key.startswith(LAYER) for key in keys):
                yield Chart(f"heat-{run}", "Gradient norm by layer", HEAT, run=run)

    def _metrics(self) -> list[Chart]:
        charts: dict[object, Chart] = {}

        def add(title: str, section: str, source: Source, *part: int) -> None:
            identity, run = (title, *part), part[0] if part else None
            if identity not in charts:
                shown = title[:_MOST_CHARACTERS]
                charts[identity] = Chart(anchor("chart", identity), shown, section, run=run)
            charts[identity].sources.append(source)

        for run, digest in enumerate(self._digests):
            local = {rank: digest.ranks[rank].names() for rank in sorted(digest.ranks) if rank}
            local_keys = set().union(*local.values())
            for key in self._keys[run]:
                if key in local_keys:
                    add(key, _RANKS, Source(run, key, "rank 0"), run, 0)
                elif found := _RANK_KEY.fullmatch(key):
                    source = Source(run, key, f"rank {found[1]}")
                    add(found[2], _RANKS, source, run, int(found[1]) // MOST_RANKS)
                else:
                    add(key, _section_of(key), Source(run, key))
            for rank, keys in local.items():
                for key in keys:
                    add(key, _RANKS, Source(run, key, f"rank {rank}", rank), run, 0)
        # Totals come before their parts, such as the evaluation loss before each class's score.
        return sorted(charts.values(), key=_order)


def span_around(incident: Incident) -> Span:
    last = min(max(steps_of(incident)), incident.step + _AROUND_STEPS)
    return Span(max(incident.step - _AROUND_STEPS, 0), last + _AROUND_STEPS)


def _described(chart: Chart) -> dict[str, Any]:
    described: dict[str, Any] = {
        "id": chart.id,
        "title": chart.title,
        "section": chart.section,
        "run": chart.run,
    }
    if chart.around:
        described |= {"span": span_around(chart.around), "step": chart.around.step}
    return described


def _section_of(key: str) -> str:
    if key == LOSS:
        return "Other metrics"
    if eval_loss_key([key]):
        return "Evaluation"
    return next((title for title, starts in _SECTIONS.items() if key.startswith(starts)), _OWN)


def _order(chart: Chart) -> tuple[bool, float]:
    depth = math.inf if chart.section == _LAYERS else chart.title.count("/")
    return not eval_loss_key([chart.title]), depth
