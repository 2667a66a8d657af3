"""`WandB`: Weights & Biases."""

import dataclasses
import re
import shutil
from pathlib import Path
from typing import Any, Literal

from stepwatch.api.records import ENDED_WELL, Incident, Row
from stepwatch.api.sink import RunInfo, Sink
from stepwatch.utils.imports import require_extra


class WandB(Sink):
    """Logs metrics, incidents and files to W&B. A resumed run continues the same W&B run.

    It needs the `wandb` extra. The W&B run has the same ID as the stepwatch run.
    """

    close_timeout_s = 60.0

    project: str | None = None
    """The W&B project. By default `$WANDB_PROJECT`."""
    entity: str | None = None
    """The W&B team or user. By default `$WANDB_ENTITY`."""
    group: str | None = None
    """A name under which W&B groups related runs. By default there is none."""
    tags: list[str] = dataclasses.field(default_factory=list)
    """A list of tags, for filtering runs in W&B."""
    mode: Literal["online", "offline"] | None = None
    """`online` or `offline`. By default `$WANDB_MODE`, or else `online`."""
    files: bool = True
    """If true, also upload checkpoints and the files in `artifacts/`."""

    def __post_init__(self) -> None:
        require_extra("wandb", "wandb")
        self._run: Any = None

    @property
    def takes_files(self) -> bool:
        return self.files

    def open(self, run: RunInfo) -> None:
        import wandb

        self._status = run.status
        self._pending = run.folder / "wandb" / ".latest-checkpoint"
        self._latest_checkpoint: str | None = None
        self._run = wandb.init(
            id=run.run_id,
            name=run.name,
            project=self.project,
            entity=self.entity,
            group=self.group,
            tags=self.tags or None,
            mode=self.mode,
            config={"stepwatch": dict(run.config)},
            dir=run.folder,
            resume="allow",
            reinit="create_new",  # Leaves the user's `wandb.run` alone.
            settings=wandb.Settings(console="off", quiet=True),
        )
        # W&B's built-in step cannot decrease, but the run's step does after a resume.
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self._run.log({**row.metrics, "step": row.step})

    def write_incident(self, incident: Incident) -> None:
        self._run.log({f"incidents/{incident.kind}": incident.message, "step": incident.step})

    def write_file(self, name: str, path: Path) -> bool:
        if not (path.is_dir() and self._run.offline):
            self._log_artifact(name, path)
            return True
        # Offline, every logged checkpoint would stay on the disk until it is synced.
        self._latest_checkpoint = None
        shutil.rmtree(self._pending, ignore_errors=True)
        shutil.copytree(path, self._pending)
        self._latest_checkpoint = name
        return False

    def close(self) -> None:
        if self._run is None:
            return
        try:
            if self._latest_checkpoint:
                kept = self._pending.rename(Path(self._run.dir).with_name("checkpoint"))
                self._log_artifact(self._latest_checkpoint, kept)
        finally:
            run, self._run = self._run, None
            run.summary["stepwatch/status"] = self._status()
            run.finish(exit_code=0 if self._status() in ENDED_WELL else 1)

    def _log_artifact(self, name: str, path: Path) -> None:
        import wandb

        # Checkpoints are versions of one artifact, each under its own alias.
        kind, alias = "checkpoint" if path.is_dir() else "file", _as_name(name.partition("/")[2])
        title = f"{self._run.id}-{'checkpoint' if path.is_dir() else alias}"[:128]
        artifact = wandb.Artifact(
            title, "model" if path.is_dir() else kind, metadata={"name": name}
        )
        if path.is_dir():  # By default, W&B keeps two copies in the home folder.
            artifact.add_dir(str(path), skip_cache=True, policy="immutable")
        else:
            artifact.add_file(str(path), name=name.rpartition("/")[2], skip_cache=True)
        logged = self._run.log_artifact(artifact, aliases=["latest", alias[-64:] or kind])
        if not self._run.offline:
            logged.wait()


def _as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)
