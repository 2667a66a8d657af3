"""Checkpoint code that all torch trainers share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import digests, other_weights, plain_data, rng
from stepwatch.backends.torch.state.data_position import DataPosition, Place
from stepwatch.backends.torch.state.fingerprint import Fingerprint
from stepwatch.backends.torch.state.hyperparameters import Hyperparameters
from stepwatch.backends.torch.state.live_state import LiveState
from stepwatch.backends.torch.state.repair import add_missing_groups
from stepwatch.checkpoint import settings
from stepwatch.checkpoint.manifest import DELIVERED_WEIGHTS, rank_file
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload, SaveAbandoned
from stepwatch.checkpoint.source import Source, StateCheck, Writer
from stepwatch.engine.engine import Engine
from stepwatch.engine.plan import Plan
from stepwatch.hosts.common.state_keeper import StateKeeper
from stepwatch.utils.patches import Patches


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
    """This rank's buffers, in the plain loop's checkpoints of format version 1."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        given = {name: stored[name] for name in names if name in stored}
        return cls(**{**given, "data": stored["data"] or no_position()})

    @classmethod
    def read(cls, resume: Resume, ranks: Ranks) -> Self:
        """Read this rank's file. A rank that is new gets rank 0's state, except for the RNG."""
        is_new = ranks.rank >= resume.manifest.world_size
        state = cls.from_dict(_read_rank_file(resume, 0 if is_new else ranks.rank))
        if resume.manifest.world_size != ranks.world_size:
            state.data, state.buffers = {**state.data, "loaders": None}, {}
        if is_new:
            state.rng = None
        return state

    def to_bytes(self) -> bytes:
        return plain_data.to_bytes(plain_data.pack(vars(self)))


def _read_rank_file(resume: Resume, rank: int) -> dict[str, Any]:
    return dict(plain_data.unpack(plain_data.read(resume.folder / rank_file(rank))))


class TorchSaving(Source):
    """The base of each torch trainer's side of checkpointing."""

    def __init__(self, engine: Engine, device: torch.device, optimizers: Sequence[Any]) -> None:
        self._engine = engine
        self._model: nn.Module = engine.run.model
        self._device = device
        self._keeper = StateKeeper(engine.run, optimizers)
        self._scored: other_weights.ScoredWeights | None = None
        self._saved_mark: object = None

    @abstractmethod
    def rank_state(self) -> RankState: ...

    @abstractmethod
    def payload(self, *, weights_only: bool) -> Payload: ...

    def capture(self, *, weights_only: bool) -> Payload:
        self._saved_mark = self.weights_mark()
        return self.payload(weights_only=weights_only)

    def weights_mark(self) -> object:
        return weights.mark(self._model)

    def weights_digest(self) -> str:
        return " ".join(map(digests.digest, LiveState(self._model, []).tensors.values()))

    def batch_checksum(self, batch: Any) -> torch.Tensor | None:
        return digests.batch_checksum(batch)

    def check_state(self, resume: Resume, changed: settings.Changes) -> StateCheck | None:
        outcome = self._keeper.check(resume, keeps_trainable="trainable" in changed)
        self._saved_mark = self.weights_mark()
        return outcome

    def find_state(self, resume: Resume) -> Callable[[], None] | None:
        return self._keeper.find(resume)

    def follow_evaluations(self) -> None:
        self._scored = other_weights.ScoredWeights(self._model)
        self._engine.hooks.add_first(self._scored)

    def scored_weights(self) -> Writer | None:
        return self._scored.writer() if self._scored else None

    def delivered_weights(self) -> Writer | None:
        if self._saved_mark in (None, self.weights_mark()):
            return None
        return other_weights.copy_weights(self._model, self._engine.run.warn)

    def deliver(self, resume: Resume) -> None:
        path = resume.folder / DELIVERED_WEIGHTS
        if path.exists() and self._saved_mark == self.weights_mark():
            other_weights.load_weights(self._model, path)

    def restore_rng(self, state: RankState) -> None:
        if state.rng:
            rng.restore(state.rng, self._device)

    def _written_by_trainer(
        self, entry: str, save: Callable[[Path, str], None], *, is_resumable: bool
    ) -> Payload:
        """Return a payload whose `save(folder, location)` makes the trainer write `entry`."""
        run = self._engine.run
        weights.reshard(self._model)
        about = {"host": run.host.name, "entry": entry, **weights.about(self._model)}
        own = {rank_file(run.rank): self.rank_state().to_bytes()}
        keeper = self._keeper if is_resumable else None
        return _TrainerPayload(about, save, own, weights.are_finite(self._model), run.ranks, keeper)


@dataclasses.dataclass
class _TrainerPayload:
    """A trainer's own checkpoint. Training waits for the write, which reads the live state."""

    about: Mapping[str, Any]
    save: Callable[[Path, str], None]
    files: Mapping[str, bytes]
    is_finite: bool
    ranks: Ranks
    keeper: StateKeeper | None
    is_copy: bool = False

    def write(self, folder: Path, location: str) -> dict[str, Any]:
        try:
            self.save(folder, location)
            for name, data in self.files.items():
                (folder / name).write_bytes(data)
        except SaveAbandoned:
            raise
        except Exception:
            self.ranks.gather(True)
            raise
        has_failed_elsewhere = bool(self.ranks.gather(None))
        added = self.keeper.complete(folder) if self.keeper and not has_failed_elsewhere else []
        return {"healthy": self.is_finite, "files": [*self.files, *added]}

    def finish(self, folder: Path, notes: Sequence[Mapping[str, Any]]) -> None:
        if not (folder / self.about["entry"]).exists():
            raise FileNotFoundError(f"the trainer returned without writing {self.about['entry']}")


def check_before_loading(resume: Resume, host: str, model: nn.Module) -> None:
    """Raise if the checkpoint is from another model, or if its metadata would run code."""
    resume.check_model(host, weights.shapes(model))
    if any(name.endswith(".metadata") for name in resume.manifest.files):
        from stepwatch.backends.torch.state.safe_dcp import check_metadata_under

        check_metadata_under(resume.folder)


def prepare_optimizers(
    resume: Resume,
    plan: Plan,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    patches: Patches,
    like_rank: int = 0,
) -> None:
    """Call before the optimizers load their state. It gives them the groups that the run had."""
    resume.check_optimizer(plan.settings)
    if saved := Fingerprint.read(resume.folder, like_rank):
        add_missing_groups(LiveState(model, optimizers), saved.groups, patches)


def reapply(asked: Hyperparameters, resume: Resume, plan: Plan, ranks: Ranks) -> None:
    """Call on all ranks after the load, to let the script's new settings outrank the saved ones."""
    changed = ranks.on_rank_zero(lambda: settings.changes(resume.manifest.settings, plan.settings))
    for name in asked.reapply(changed):
        plan.settings[name] = changed[name][0]


def find_place(
    position: DataPosition,
    state: RankState,
    done: int,
    resume: Resume | None,
    ranks: Ranks,
    multiple: int = 1,
) -> Place:
    """Call on all ranks. `resume` is `None` if the state is from the user's own checkpoint."""

    def of_all_ranks() -> list[dict[str, Any]]:
        if resume is None:
            return [state.data] if state.data["batching"]["ranks"] == 1 else []
        return [_read_rank_file(resume, r)["data"] for r in range(resume.manifest.world_size)]

    return position.find_place(
        state.data, done, ranks, of_all_ranks=of_all_ranks, multiple=multiple
    )
