"""A trainer's own checkpoint as the payload of ours."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.hosts.pytorch import plain_data, weights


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
        from stepwatch.hosts.pytorch.safe_dcp import check_metadata_under

        check_metadata_under(resume.folder)
