"""Fingerprints a rank's live state at a save, stores what the files lack, and checks a load."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepwatch.api.run import Run
from stepwatch.backends.torch import wrappers
from stepwatch.backends.torch.snapshots import TorchSnapshots
from stepwatch.backends.torch.state import repair, stored_tensors
from stepwatch.backends.torch.state.digests import digest, is_plain, kind_of
from stepwatch.backends.torch.state.fingerprint import Fingerprint, FrozenWeights
from stepwatch.backends.torch.state.live_state import (
    BUFFER,
    OPTIMIZER,
    PARAMETER,
    LiveState,
    leaves,
    local_optimizer,
)
from stepwatch.backends.torch.weights import local
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.source import StateCheck
from stepwatch.engine.waiting import patiently_on_rank_zero

OWN_STATE = "the state that each rank had of its own, which fits only the same number of ranks"


class StateKeeper:
    def __init__(self, run: Run, optimizers: Sequence[Any]) -> None:
        self.stores_optimizer = True
        """False if the user has asked the trainer not to save the optimizer."""
        self.reads_files = True
        """False for DeepSpeed's files, which are cut up otherwise. Only buffers are added."""
        self._run = run
        self._optimizers = optimizers
        self._frozen = FrozenWeights()

    def live(self) -> LiveState:
        return LiveState(self._run.model, self._optimizers)

    def note_frozen(self, is_left_out: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Call before training and before `check`, while frozen weights are as they were built."""
        live = self.live()
        self._frozen.note(live, [k for k in live.frozen if is_left_out(live.parameters[k])])

    def digest_if_as_built(self, name: str, tensor: Tensor) -> str | None:
        return self._frozen.digest_if_as_built(name, tensor)

    def extras(self) -> dict[str, Tensor]:
        """Return the further tensors that a rollback restores, if the run can roll back."""
        return _tensors_of({name: part.state_dict() for name, part in self._parts().items()})

    def complete(self, folder: Path) -> list[str]:
        """Add the fingerprint to a trainer's files, and each tensor that they do not hold as it is.

        Call it on all ranks. It returns the names of the files that this rank has added.
        """
        run, live = self._run, self.live()
        tensors = live.tensors
        saved, to_store = Fingerprint.outline(live, tensors), {}
        saved.extras = {name: digest(each) for name, each in self.extras().items()}
        for name, tensor in tensors.items():
            as_built = self.digest_if_as_built(name, tensor)
            saved.tensors[name] = as_built or digest(tensor)
            is_wanted = self.stores_optimizer or not name.startswith(OPTIMIZER)
            is_wanted &= self.reads_files or name.startswith(BUFFER)
            if is_wanted and not as_built and is_plain(tensor) and name not in saved.sharded:
                to_store[saved.tensors[name]] = tensor
        path = folder / f"supplement-rank{run.rank}.pt"
        path.unlink(missing_ok=True)  # It is from a failed attempt.

        def read_back() -> list[list[str]]:
            kinds = set(map(kind_of, to_store.values()))
            found = stored_tensors.digests_in(folder, kinds) if self.reads_files else set()
            return [sorted(found), [each for each in to_store if each not in found]]

        run.ranks.barrier()
        in_files, from_rank_zero = patiently_on_rank_zero(run.ranks, read_back)
        stored = {*in_files, *(from_rank_zero if run.rank else ())}
        missing = {
            k: v.detach().to("cpu", copy=True) for k, v in to_store.items() if k not in stored
        }
        if missing:
            torch.save(missing, path)
        return [saved.write(folder, run.rank), *([path.name] if missing else [])]

    def check(self, resume: Resume, *, keeps_trainable: bool) -> StateCheck | None:
        """With `keeps_trainable`, the script now trains other parameters on purpose."""
        run = self._run
        saved = Fingerprint.read(resume.folder, run.rank)
        if saved is None:
            return None
        repair.match_pruning(run.model, [name.removeprefix(PARAMETER) for name in saved.tensors])
        live = self.live()
        flipped = [] if keeps_trainable else repair.set_trainable(live, saved.frozen)
        is_resharded = resume.manifest.world_size != run.world_size
        mending = repair.Repair(
            live,
            saved,
            resume.folder,
            ignored=_incomparable(live, saved, is_resharded=is_resharded),
            digest_of=lambda name, each: self.digest_if_as_built(name, each) or digest(each),
        )
        mending.apply()
        self._frozen.forget(mending.mended)
        is_lost = is_resharded and run.rank == 0 and self._had_own_state(resume, saved)
        return StateCheck(
            put_back=[*mending.mended, *(f"requires_grad of {name}" for name in flipped)],
            differs=[*mending.differs, *[OWN_STATE] * is_lost],
        )

    def find(self, resume: Resume) -> Callable[[], None] | None:
        saved = Fingerprint.read(resume.folder, self._run.rank)
        if saved is None or resume.manifest.world_size != self._run.world_size:
            return None
        mending = repair.Repair(self.live(), saved, resume.folder)
        parts = self._parts()
        states = {name: part.state_dict() for name, part in parts.items()}
        extras = {k: v for k, v in _tensors_of(states).items() if k in saved.extras}
        found = stored_tensors.find(resume.folder, {saved.extras[k]: v for k, v in extras.items()})
        if mending.differs:
            return None

        def load() -> None:
            mending.apply()
            self._frozen.forget(mending.mended)
            for name, tensor in extras.items():
                value = found.get(saved.extras[name])
                if value is not None and kind_of(local(tensor)) == kind_of(value):
                    repair.copy_into(tensor, value)
                else:
                    self._run.warn(f"the checkpoint lacks {name}, so that is not rolled back")
            for name, part in parts.items():
                if _tensors_of({name: states[name]}):
                    part.load_state_dict(states[name])

        return load

    def _parts(self) -> dict[str, Any]:
        snapshots = self._run.host.snapshots
        can_roll_back = self._run.health.can_roll_back
        return snapshots.extras if can_roll_back and isinstance(snapshots, TorchSnapshots) else {}

    def _had_own_state(self, resume: Resume, first: Fingerprint) -> bool:
        """Buffers do not count: DDP overwrites them with rank 0's."""
        is_partitioned = any(local_optimizer(each) is not each for each in self._optimizers)
        harmless = (BUFFER, OPTIMIZER) if is_partitioned else BUFFER

        def shared(saved: Fingerprint | None) -> dict[str, str]:
            assert saved is not None
            kept = saved.tensors.keys() - saved.sharded
            return {name: saved.tensors[name] for name in kept if not name.startswith(harmless)}

        others = (Fingerprint.read(resume.folder, r) for r in range(1, resume.manifest.world_size))
        return any(shared(each) != shared(first) for each in others)


def _tensors_of(states: dict[str, Any]) -> dict[str, Tensor]:
    slots = (leaf for name in states for leaf in leaves(name, states, name))
    return {name: slot.value for name, slot in slots if isinstance(slot.value, Tensor)}


def _incomparable(live: LiveState, saved: Fingerprint, *, is_resharded: bool) -> set[str]:
    """Return what is cut up differently than at the save, so that no digest can match."""
    now = {name for name, each in live.tensors.items() if wrappers.is_dtensor(each)}
    if not is_resharded:
        is_missing = set(saved.sharded) - live.slots.keys()
        return (now ^ set(saved.sharded)) - is_missing
    moved = live.slots.keys() ^ {*saved.tensors, *saved.scalars}
    return {*now, *saved.sharded, *(name for name in moved if name.startswith(OPTIMIZER))}
