"""The plain loop's checkpoints: copied at the save point, written in the background."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import plain_data
from stepwatch.checkpoint.manifest import rank_file
from stepwatch.hosts.loop.support import Setup

if TYPE_CHECKING:
    from stepwatch.backends.torch.state.staging import Staging

HOST = "the plain loop"


class LoopSource:
    def __init__(
        self, setup: Setup, ranks: Ranks, rank_state: Callable[[], dict[str, Any]]
    ) -> None:
        self._setup = setup
        self._ranks = ranks
        self._rank_state = rank_state
        self._staging: Staging | None = None

    def capture(self, *, weights_only: bool) -> "LoopPayload":
        # Imported on the first save: torch's distributed checkpoints take a while to load.
        from stepwatch.backends.torch.state.staging import Staging
        from stepwatch.hosts.loop import saved_objects

        model, rank = self._setup.model, self._ranks.rank
        packed, tensors = saved_objects.collect(self._setup, weights_only=weights_only)
        self._staging = self._staging or Staging(self._ranks)
        self._staging.stage(tensors)
        own = {} if weights_only else self._rank_state()
        if own and rank:  # Running statistics can differ between ranks.
            own["buffers"] = {name: weights.local(each) for name, each in model.named_buffers()}
        files = {rank_file(rank): plain_data.to_bytes(plain_data.pack(own))}
        if rank == 0:
            files[saved_objects.OBJECTS] = plain_data.to_bytes(packed)
        return LoopPayload(self._staging, files, {"host": HOST, **weights.about(model)})

    def weights_mark(self) -> object:
        return weights.mark(self._setup.model)

    def pinned_steps(self) -> Sequence[int]:
        return ()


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
