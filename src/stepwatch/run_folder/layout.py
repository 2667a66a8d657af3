"""The file names and the format version of a run folder."""

import itertools
import json
from pathlib import Path
from typing import Any

from stepwatch.utils.errors import RunFolderError

FORMAT_VERSION = 1

MANIFEST = "run.json"
METRICS = "metrics.jsonl"
INCIDENTS = "incidents.jsonl"
RANKS = "ranks"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
RESUMABLE = "resumable"
"""Holds the full checkpoints if a `weights_only` saver uses `CHECKPOINTS`."""
UNSENT = "unsent"
ARTIFACTS = "artifacts"
EARLIER = "earlier"
EVALUATIONS = "evaluations"
TRIALS = "trials"
STEP_LOGS = ".steps"
CSV = "metrics.csv"
REPORT = "report.html"
COMPARISON = "comparison.html"
LOCK = ".lock"
RESTARTS = ".restarts"

RECORDS = (METRICS, INCIDENTS, RANKS, TENSORBOARD, ARTIFACTS, CSV, REPORT, COMPARISON, MANIFEST)
"""The files of one run. The manifest is last, so that an interrupted move is repeated."""


class DamagedManifestError(RunFolderError):
    """run.json is not JSON, as when a machine lost power or a copy was cut short."""


def rank_folder(folder: Path, rank: int) -> Path:
    """Return the folder that holds a rank's metrics and incidents."""
    return folder / RANKS / str(rank) if rank else folder


def holds_run(folder: Path) -> bool:
    """Without run.json or metrics.jsonl, folders such as artifacts/ belong to the user."""
    return (folder / MANIFEST).exists() or (folder / METRICS).exists()


def next_numbered(parent: Path) -> Path:
    folders = (parent / f"{number:03d}" for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the content of run.json, or `None` if it is missing. A newer format is refused."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        kind = RunFolderError if isinstance(error, OSError) else DamagedManifestError
        raise kind(f"cannot read {path}: {error}") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise RunFolderError(f"{path} is not a stepwatch file: it has no 'format_version'")
    if manifest["format_version"] > FORMAT_VERSION:
        raise RunFolderError(
            f"{path} has format version {manifest['format_version']}, and this stepwatch reads "
            f"up to {FORMAT_VERSION}. Upgrade stepwatch to open it."
        )
    return manifest
