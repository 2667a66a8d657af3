"""The file of each rank's own in a checkpoint: clock, callbacks, generators and data position."""

from typing import Any

from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import INEXACT, Resume
from stepwatch.core.host import Ranks
from stepwatch.core.notices import warn
from stepwatch.hosts.pytorch import plain_data

NO_POSITION: dict[str, Any] = {"marks": {}, "generators": [], "loaders": None}


def read_rank_state(resume: Resume, ranks: Ranks) -> dict[str, Any]:
    """On another number of ranks, a new rank takes rank 0's state but not its generators."""
    saved_ranks = resume.manifest.world_size
    is_new = ranks.rank >= saved_ranks
    state: dict[str, Any] = plain_data.unpack(
        plain_data.read(resume.folder / rank_file(0 if is_new else ranks.rank))
    )
    if saved_ranks != ranks.world_size:
        if ranks.rank == 0:
            warn(f"{INEXACT}: it goes from {saved_ranks} to {ranks.world_size} ranks")
        state |= {"data": {**(state.get("data") or NO_POSITION), "loaders": None}, "buffers": {}}
    if is_new:
        state["rng"] = None
    return state
