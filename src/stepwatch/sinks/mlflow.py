"""`MLflow`: an MLflow tracking server or store."""

import dataclasses
import hashlib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stepwatch.api.records import Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.utils.imports import require_extra

_RUN_TAG = "stepwatch.run_id"
_MAX_BATCH = 1000
"""The most metrics that MLflow takes in one call."""
_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "crashed": "FAILED"}


class MLflow(Sink):
    """Logs metrics, incidents and files to MLflow. A resumed run continues the same MLflow run.

    It needs the `mlflow` extra. The MLflow run is found again by its `stepwatch.run_id` tag.
    """

    close_timeout_s = 60.0

    tracking_uri: str | None = None
    """The URI of the tracking server or store. By default MLflow's own setting, such as
    `$MLFLOW_TRACKING_URI`."""
    experiment: str | None = None
    """The experiment's name. It is created if it does not exist. By default
    `$MLFLOW_EXPERIMENT_NAME`, or else `Default`."""
    tags: dict[str, str] = dataclasses.field(default_factory=dict)
    """A mapping of tags, which are set when the MLflow run is created."""
    files: bool = True
    """If true, also upload checkpoints and the files in `artifacts/`."""

    def __post_init__(self) -> None:
        require_extra("mlflow", "mlflow")
        self._client: Any = None

    @property
    def takes_files(self) -> bool:
        return self.files

    def open(self, run: RunInfo) -> None:
        from mlflow import MlflowClient

        self._status = run.status
        client = MlflowClient(self.tracking_uri)
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{run.run_id}'")
        tags = {**self.tags, _RUN_TAG: run.run_id}
        tracked = earlier[0] if earlier else client.create_run(experiment, None, tags, run.name)
        self._client, self._id = client, tracked.info.run_id
        self._pending: list[Any] = []
        self._names: dict[str, str] = {}
        client.update_run(self._id, status="RUNNING")
        client.log_dict(self._id, dict(run.config), "stepwatch.json")

    def write(self, row: Row) -> None:
        from mlflow.entities import Metric

        for key, value in row.metrics.items():
            name = self._names.get(key) or self._names.setdefault(key, _as_name(key))
            self._pending.append(Metric(name, value, int(row.time * 1000), row.step))

    def write_incident(self, incident: Incident) -> None:
        self.write(Row(incident.step, incident.time, {f"incidents/{incident.kind}": 1.0}))
        name = _as_name(f"incidents/step{incident.step}-{incident.kind}-{incident.time:.3f}.json")
        self._client.log_dict(self._id, incident._asdict(), name)

    def write_file(self, name: str, path: Path) -> None:
        inside = name.partition("/")[2] or name  # Without the run's name.
        if path.is_dir():
            self._client.log_artifacts(self._id, str(path), inside)
        else:
            self._client.log_artifact(self._id, str(path), posixpath.dirname(inside) or None)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for start in range(0, len(pending), _MAX_BATCH):
            self._client.log_batch(self._id, pending[start : start + _MAX_BATCH], synchronous=True)

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.set_terminated(self._id, _STATUSES.get(self._status(), "KILLED"))

    def secret_values(self) -> Sequence[str]:
        password = urlsplit(self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")).password
        return [password] if password else []


def _as_name(key: str) -> str:
    """Return a name that MLflow accepts, because one invalid name fails the whole batch.

    A name that had to change gets a hash, so that different keys stay different.
    """
    parts = re.sub(r"[^\w\-. /]", "_", key, flags=re.ASCII).split("/")
    name = "/".join(part.lstrip(".") or "_" for part in parts)
    if name == key and len(name) <= 250:
        return name
    return f"{name[:240]}_{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:6]}"
