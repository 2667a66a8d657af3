"""The plain loop's checkpoints: copied at the save point, written in the background."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import plain_data, rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving, no_position
from stepwatch.hosts.loop.support import NAME, Setup

if TYPE_CHECKING:
    from stepwatch.backends.torch.state.staging import Staging


@dataclass(kw_only=True)
class LoopState(RankState):
    rank: int
    in_evaluation: bool
    length: int | None
    """The number of batches in an epoch."""


class LoopSaving(TorchSaving):
    def __init__(self, engine: Engine, setup: Setup, device: torch.device) -> None:
        super().__init__(engine, device)
        self.position: DataPosition | None = None
        self._setup = setup
        self._staging: Staging | None = None

    def rank_state(self) -> LoopState:
        engine = self._engine
        return LoopState(
            run=engine.state_dict(),
            data=self.position.state_dict() if self.position else no_position(),
            rng=rng.capture(self._device),
            rank=engine.run.rank,
            in_evaluation=engine.is_evaluating,
            length=engine.clock.batches_per_epoch,
        )

    def capture(self, *, weights_only: bool) -> "LoopPayload":
        # Imported on the first save: torch's distributed checkpoints take a while to load.
        from stepwatch.backends.torch.state.staging import Staging
        from stepwatch.hosts.loop import saved_objects

        model, ranks = self._setup.model, self._engine.run.ranks
        packed, tensors = saved_objects.collect(self._setup, weights_only=weights_only)
        self._staging = self._staging or Staging(ranks)
        self._staging.stage(tensors)
        own = None if weights_only else self.rank_state()
        if own and ranks.rank:
            own.buffers = {name: weights.local(each) for name, each in model.named_buffers()}
        files = {rank_file(ranks.rank): own.to_bytes() if own else plain_data.to_bytes({})}
        if ranks.rank == 0:
            files[saved_objects.OBJECTS] = plain_data.to_bytes(packed)
        return LoopPayload(self._staging, files, {"host": NAME, **weights.about(model)})


def load(resume: Resume, setup: Setup, ranks: Ranks) -> LoopState:
    """Load the model, the optimizers and the other objects, and return this rank's own state."""
    from stepwatch.hosts.loop import saved_objects

    resume.check_model(NAME, weights.shapes(setup.model))
    state = LoopState.read(resume, ranks)
    saved_objects.restore(setup, resume.folder)
    for name, buffer in setup.model.named_buffers():
        if name in state.buffers and state.buffers[name].shape == weights.local(buffer).shape:
            weights.local(buffer).copy_(state.buffers[name])
    return state


class LoopPayload:
    is_copy = True

    def __init__(
        self, staging: "Staging", files: dict[str, bytes], about: Mapping[str, Any]
    ) -> None:
        self.about = about
        self._staging = staging
        self._files = files

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        for name, data in self._files.items():
            (folder / name).write_bytes(data)
        places = self._staging.write(folder)
        copies = (self._staging.copies.get(f"model/{name}") for name in self.about["shapes"])
        return {
            "healthy": all(weights.is_finite(each) for each in copies if each is not None),
            "files": sorted({*self._files, *(place[0] for place in places)}),
            "places": places,
        }

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        self._staging.finish(folder, [note["places"] for note in notes])
