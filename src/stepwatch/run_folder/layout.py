"""The names and the format version of a run folder."""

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
"""Has the full saves, if those in `CHECKPOINTS` are of the weights only."""
ARTIFACTS = "artifacts"
EARLIER = "earlier"
EVALUATIONS = "evaluations"
CSV = "metrics.csv"
REPORT = "report.html"
LOCK = ".lock"

RECORDS = (METRICS, INCIDENTS, RANKS, TENSORBOARD, ARTIFACTS, CSV, REPORT, MANIFEST)
"""What belongs to one run. The manifest is last, so a move that is cut short is done again."""


def rank_folder(folder: Path, rank: int) -> Path:
    """Where a rank's metrics and incidents are."""
    return folder / RANKS / str(rank) if rank else folder


def holds_run(folder: Path) -> bool:
    """Without a file of ours, folders such as artifacts/ are the user's own."""
    return (folder / MANIFEST).exists() or (folder / METRICS).exists()


def next_numbered(parent: Path) -> Path:
    homes = (parent / f"{number:03d}" for number in itertools.count(1))
    return next(home for home in homes if not home.exists())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The content of run.json, if there is one. A newer format than ours is refused."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise RunFolderError(f"cannot read {path}: {error}") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format_version"), int):
        raise RunFolderError(f"{path} is not stepwatch's: it has no 'format_version'")
    if manifest["format_version"] > FORMAT_VERSION:
        raise RunFolderError(
            f"{path} has format version {manifest['format_version']}, and this stepwatch reads "
            f"up to {FORMAT_VERSION}. Upgrade stepwatch to open it."
        )
    return manifest
