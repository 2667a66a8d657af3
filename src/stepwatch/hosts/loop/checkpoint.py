"""The plain loop's checkpoints: copied at the save point, written in the background."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.state import plain_data, rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.backends.torch.state.digests import digest, is_plain, memory_of, replica_checksum
from stepwatch.backends.torch.state.fingerprint import Fingerprint
from stepwatch.backends.torch.state.replicas import unlike_rank_zero
from stepwatch.checkpoint.manifest import rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload
from stepwatch.checkpoint.settings import Changes
from stepwatch.checkpoint.source import StateCheck
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving, no_position
from stepwatch.hosts.common.state_keeper import OWN_STATE
from stepwatch.hosts.loop.support import NAME, Setup

if TYPE_CHECKING:
    from stepwatch.backends.torch.state.staging import Staging

_EXTRA = "extra "


@dataclass(kw_only=True)
class LoopState(RankState):
    rank: int
    in_evaluation: bool
    length: int | None
    """The number of batches in an epoch."""
    schedulers: dict[str, Any] | None = None
    """The state of the schedulers that the loop steps itself and has not told `Watch` of."""
    objects: dict[str, Any] | None = None
    """Under DeepSpeed, the state of the schedulers and of the objects in `state=`."""


class LoopSaving(TorchSaving):
    def __init__(
        self, engine: Engine, setup: Setup, backend: TorchBackend, unlisted: Mapping[str, Any]
    ) -> None:
        super().__init__(engine, backend.device, backend.stateful_optimizers)
        self.position: DataPosition | None = None
        self._setup = setup
        self._unlisted = unlisted
        self._staging: Staging | None = None

    def note_frozen(self) -> None:
        """Only frozen weights that the model's `state_dict` leaves out need to be read."""
        if any(not each.requires_grad for each in self._model.parameters()):
            listed = self._model.state_dict().values()
            saved = {memory_of(each) for each in listed if isinstance(each, Tensor)}
            self._keeper.note_frozen(lambda each: memory_of(each) not in saved)

    def look_for_scored_weights(self, *_: Any) -> None:
        if self._scored and not torch.compiler.is_compiling():
            self._scored.look(self._engine.run)

    @property
    def follows_evaluations(self) -> bool:
        return self._scored is not None

    def rank_state(self) -> LoopState:
        engine, run = self._engine, self._engine.state_dict()
        done, ranks = run["clock"]["batch_in_epoch"], engine.run.ranks
        return LoopState(
            run=run,
            data=self.position.state_dict(done, ranks) if self.position else no_position(),
            rng=rng.capture(self._device),
            rank=engine.run.rank,
            in_evaluation=engine.is_evaluating,
            length=engine.clock.batches_per_epoch,
            schedulers={name: each.state_dict() for name, each in self._unlisted.items()},
        )

    def check_state(self, resume: Resume, changed: Changes) -> StateCheck | None:
        from stepwatch.hosts.loop import saved_objects

        outcome, run = super().check_state(resume, changed), self._engine.run
        is_resharded = resume.manifest.world_size != run.world_size and run.rank == 0
        if outcome and is_resharded and saved_objects.has_own_objects(resume):
            return outcome._replace(differs=list({*outcome.differs, OWN_STATE}))
        return outcome

    def payload(self, *, weights_only: bool) -> Payload:
        # Imported on the first save: torch's distributed checkpoints take a while to load.
        from stepwatch.backends.torch.state.staging import Staging
        from stepwatch.hosts.loop import saved_objects

        ranks = self._engine.run.ranks
        packed, tensors = saved_objects.collect(self._setup, weights_only=weights_only)
        saved, keys = (None, {}) if weights_only else self._outline(tensors)
        own, has_own_objects = _own_keys(packed, tensors, ranks)
        if self._setup.pipeline:  # The stages' names differ anyway.
            own = {key for key in own if not re.match(r"model/|optimizers/\d+/state/", key)}
        moved = {key: saved_objects.own_key(key, ranks.rank) for key in own}
        self._staging = staging = self._staging or Staging(ranks)
        staging.stage({moved.get(key, key): each for key, each in tensors.items()})
        for name, key in keys.items():
            keys[name] = moved.get(key, key)
            if saved and key not in staging.copies and wrappers.is_dtensor(tensors[key]):
                saved.tensors[name] = digest(tensors[key])  # Another replica writes this shard.
        state = plain_data.to_bytes({}) if weights_only else self.rank_state().to_bytes()
        files = {rank_file(ranks.rank): state}
        if ranks.rank == 0 or has_own_objects:
            files[saved_objects.objects_file(ranks.rank)] = plain_data.to_bytes(packed)
        about = {"host": NAME, **weights.about(self._setup.model)}
        parameters = [moved.get(key, key) for key in (f"model/{name}" for name in about["shapes"])]
        about |= self._setup.pipeline.about if self._setup.pipeline else {}
        return LoopPayload(staging, files, about, parameters, saved, keys, ranks.rank)

    def _outline(self, tensors: dict[str, Tensor]) -> tuple[Fingerprint, dict[str, str]]:
        """Add the live tensors that `tensors` lacks. Return the key of each that needs a digest."""
        live = self._keeper.live()
        named, keys = live.tensors, {}
        saved = Fingerprint.outline(live, named)
        by_memory = {memory_of(each): key for key, each in tensors.items()}
        extras = {_EXTRA + name: each for name, each in self._keeper.extras().items()}
        for name, tensor in (named | extras).items():
            if key := by_memory.get(memory_of(tensor)):
                keys[name] = key
            elif as_built := self._keeper.digest_if_as_built(name, tensor):
                saved.tensors[name] = as_built
            elif name in extras or not is_plain(tensor):
                saved.tensors[name] = digest(tensor)
            else:
                keys[name] = by_memory[memory_of(tensor)] = f"live/{name}"
                tensors[f"live/{name}"] = tensor.detach()
        return saved, keys


def _own_keys(packed: Any, tensors: Mapping[str, Tensor], ranks: Ranks) -> tuple[set[str], bool]:
    """Return the keys of the tensors that differ from rank 0's, and whether `packed` does."""
    if ranks.world_size == 1:
        return set(), False
    whole = {key: each for key, each in tensors.items() if not wrappers.is_dtensor(each)}
    checksums = {key: replica_checksum(each) for key, each in whole.items()}
    own = unlike_rank_zero({**checksums, "": repr(packed)}, ranks)
    return own - {""}, "" in own


@dataclass
class LoopPayload:
    staging: "Staging"
    files: dict[str, bytes]
    about: Mapping[str, Any]
    parameter_keys: Sequence[str]
    fingerprint: Fingerprint | None
    digest_keys: Mapping[str, str]
    """The staged copy from which each missing digest of the fingerprint is computed."""
    rank: int
    is_copy: bool = True

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        places = self.staging.write(folder)
        copies = (self.staging.copies.get(key) for key in self.parameter_keys)
        written = {*self.files, *(place[0] for place in places), *self._write_fingerprint(folder)}
        return {
            "healthy": all(weights.is_finite(each) for each in copies if each is not None),
            "files": sorted(written),
            "places": places,
        }

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        self.staging.finish(folder, [note["places"] for note in notes])

    def _write_fingerprint(self, folder: Path) -> list[str]:
        saved, copies = self.fingerprint, self.staging.copies
        if saved is None:
            return []
        for name, key in self.digest_keys.items():
            if name not in saved.tensors:
                saved.tensors[name] = digest(copies[key]) if key in copies else ""
        for name in [each for each in saved.tensors if each.startswith(_EXTRA)]:
            saved.extras[name.removeprefix(_EXTRA)] = saved.tensors.pop(name)
        return [saved.write(folder, self.rank)]
