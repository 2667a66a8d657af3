"""A trainer's own checkpoint as the payload of ours."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import plain_data
from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.utils.messages import INEXACT, warn


class TrainerPayload:
    """Written during the pause, since the trainer reads its live state."""

    is_copy = False

    def __init__(
        self,
        model: nn.Module,
        save: Callable[[Path, str], None],
        *,
        host: str,
        entry: str,
        rank: int,
        rank_state: Mapping[str, Any],
    ) -> None:
        weights.reshard(model)
        self.about: Mapping[str, Any] = {"host": host, "entry": entry, **weights.about(model)}
        self._is_healthy = weights.are_finite(model)
        self._save = save
        self._rank_file = rank_file(rank)
        self._rank_state = plain_data.to_bytes(plain_data.pack(rank_state))

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        self._save(folder, location)
        (folder / self._rank_file).write_bytes(self._rank_state)
        return {"healthy": self._is_healthy, "files": [self._rank_file]}

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        if not (folder / self.about["entry"]).exists():
            raise FileNotFoundError(f"the trainer returned without writing {self.about['entry']}")


def check_before_loading(resume: Resume, host: str, model: nn.Module) -> None:
    resume.check_model(host, weights.shapes(model))
    if any(name.endswith(".metadata") for name in resume.manifest.files):
        from stepwatch.backends.torch.state.safe_dcp import check_metadata_under

        check_metadata_under(resume.folder)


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
