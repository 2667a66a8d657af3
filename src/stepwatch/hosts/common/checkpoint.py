"""Checkpoint code that all torch trainers share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import plain_data, rng
from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload
from stepwatch.engine.engine import Engine
from stepwatch.utils.messages import INEXACT, warn


def no_position() -> dict[str, Any]:
    return {"marks": {}, "generators": [], "loaders": None}


@dataclasses.dataclass(kw_only=True)
class RankState:
    """The content of a rank's own file in a checkpoint. Each trainer adds fields in a subclass.

    The names of the fields are the keys in the file, and so part of the checkpoint format.
    """

    run: dict[str, Any]
    """The engine's state: the clock and the callbacks."""
    data: dict[str, Any]
    """The position in the training data."""
    rng: dict[str, Any] | None = None
    """The random generators, unless the trainer saves them itself."""
    buffers: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """This rank's buffers, such as BatchNorm statistics. The shared files have only rank 0's."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        given = {name: stored[name] for name in names if name in stored}
        return cls(**{**given, "data": stored["data"] or no_position()})

    @classmethod
    def read(cls, resume: Resume, ranks: Ranks) -> Self:
        """Read this rank's file. A rank that is new gets rank 0's state, except for the RNG."""
        saved_ranks = resume.manifest.world_size
        is_new = ranks.rank >= saved_ranks
        path = resume.folder / rank_file(0 if is_new else ranks.rank)
        state = cls.from_dict(plain_data.unpack(plain_data.read(path)))
        if saved_ranks != ranks.world_size:
            if ranks.rank == 0:
                warn(f"{INEXACT}: the world size changed from {saved_ranks} to {ranks.world_size}")
            state.data, state.buffers = {**state.data, "loaders": None}, {}
        if is_new:
            state.rng = None
        return state

    def to_bytes(self) -> bytes:
        return plain_data.to_bytes(plain_data.pack(vars(self)))


class TorchSaving(ABC):
    """The base of each torch trainer's side of checkpointing. See `checkpoint.save_job.Source`."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self._engine = engine
        self._model: nn.Module = engine.run.model
        self._device = device

    @abstractmethod
    def rank_state(self) -> RankState: ...

    @abstractmethod
    def capture(self, *, weights_only: bool) -> Payload: ...

    def weights_mark(self) -> object:
        return weights.mark(self._model)

    def pinned_steps(self) -> Sequence[int]:
        return ()

    def restore_rng(self, state: RankState) -> None:
        if state.rng:
            rng.restore(state.rng, self._device)

    def _written_by_trainer(self, entry: str, save: Callable[[Path, str], None]) -> Payload:
        """Return a payload whose `save(folder, location)` makes the trainer write `entry`."""
        run = self._engine.run
        weights.reshard(self._model)
        about = {"host": run.host.name, "entry": entry, **weights.about(self._model)}
        own = {rank_file(run.rank): self.rank_state().to_bytes()}
        return _TrainerPayload(about, save, own, weights.are_finite(self._model))


@dataclasses.dataclass
class _TrainerPayload:
    """A trainer's own checkpoint. Training waits for the write, which reads the live state."""

    about: Mapping[str, Any]
    save: Callable[[Path, str], None]
    files: Mapping[str, bytes]
    is_finite: bool
    is_copy: bool = False

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        self.save(folder, location)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        return {"healthy": self.is_finite, "files": list(self.files)}

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        if not (folder / self.about["entry"]).exists():
            raise FileNotFoundError(f"the trainer returned without writing {self.about['entry']}")


def check_before_loading(resume: Resume, host: str, model: nn.Module) -> None:
    """Raise if the checkpoint is from another model, or if its metadata would run code."""
    resume.check_model(host, weights.shapes(model))
    if any(name.endswith(".metadata") for name in resume.manifest.files):
        from stepwatch.backends.torch.state.safe_dcp import check_metadata_under

        check_metadata_under(resume.folder)
