"""`Prometheus`: the latest values, to be scraped."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.utils.configurable import WHOLE
from stepwatch.utils.imports import require_extra


class Prometheus(Sink):
    """Serves each metric's latest value, the step and the incident counts at `/metrics`.

    It needs the `prometheus` extra. The server runs while the run lasts, and has no authentication.
    """

    port: Annotated[int, pydantic.Field(ge=1, le=65535), WHOLE] = 9464
    """The TCP port to listen on. Each run on a machine needs its own."""
    host: str = "127.0.0.1"
    """The address to listen on, or `0.0.0.0` for all interfaces. Anyone who can reach it can read
    the metrics."""

    def __post_init__(self) -> None:
        require_extra("prometheus_client", "prometheus")
        self._server: Any = None

    def open(self, run: RunInfo) -> None:
        from prometheus_client import CollectorRegistry, start_http_server

        self._latest = _Collector(run.name)
        registry = CollectorRegistry()
        registry.register(self._latest)
        self._server = start_http_server(self.port, self.host, registry)

    def write(self, row: Row) -> None:
        with self._latest.lock:
            self._latest.row = row
            self._latest.values.update(row.metrics)

    def write_incident(self, incident: Incident) -> None:
        with self._latest.lock:
            self._latest.incidents[incident.kind, incident.action] += 1

    def close(self) -> None:
        vars(self).pop("_latest", None)
        if self._server is not None:
            (server, thread), self._server = self._server, None
            server.shutdown()
            server.server_close()
            thread.join()


class _Collector:
    def __init__(self, name: str) -> None:
        self.lock = threading.Lock()
        self.row: Row | None = None
        self.values: dict[str, float] = {}
        self.incidents: Counter[tuple[str, str]] = Counter()
        self._name = name

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        with self.lock:
            row, values, counts = self.row, dict(self.values), dict(self.incidents)
        # Keys are labels, because as Prometheus names `grad/norm` and `grad_norm` would collide.
        metrics = GaugeMetricFamily("stepwatch_metric", "The latest value", labels=["run", "key"])
        for key, value in values.items():
            metrics.add_metric([self._name, key], value)
        incidents = CounterMetricFamily(
            "stepwatch_incidents", "Incidents in this launch", labels=["run", "kind", "action"]
        )
        for labels, count in counts.items():
            incidents.add_metric([self._name, *labels], count)
        yield from (metrics, incidents)
        if row is not None:
            for name, meaning, value in [
                ("stepwatch_step", "The latest step", row.step),
                ("stepwatch_step_timestamp_seconds", "The time of the latest step", row.time),
            ]:
                gauge = GaugeMetricFamily(name, meaning, labels=["run"])
                gauge.add_metric([self._name], value)
                yield gauge
