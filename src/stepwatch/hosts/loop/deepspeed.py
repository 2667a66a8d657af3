"""The plain loop's checkpoints under DeepSpeed, which writes and loads them itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import Payload
from stepwatch.hosts.common import zero_checkpoints
from stepwatch.hosts.loop.checkpoint import LoopSaving, LoopState
from stepwatch.hosts.loop.support import Setup
from stepwatch.utils.errors import CheckpointError

ENTRY = "deepspeed"


class ZeroSaving(LoopSaving):
    def rank_state(self) -> LoopState:
        state = super().rank_state()
        state.objects = {name: each.state_dict() for name, each in _objects(self._setup).items()}
        return state

    def payload(self, *, weights_only: bool) -> Payload:
        engine = self._setup.deepspeed

        def save(folder: Path, location: str) -> None:
            if not weights_only:
                with zero_checkpoints.saving(engine):
                    engine.save_checkpoint(str(folder / ENTRY))
            elif not engine.save_16bit_model(str(folder / ENTRY)):
                raise CheckpointError("set stage3_gather_16bit_weights_on_model_save in DeepSpeed")

        self._keeper.reads_files = False
        return self._written_by_trainer(ENTRY, save, is_resumable=not weights_only)

    def find_state(self, resume: Resume) -> Callable[[], None] | None:
        return zero_checkpoints.for_rollback(self._setup.deepspeed, resume)


def restore(setup: Setup, resume: Resume, state: LoopState) -> None:
    saved, objects = state.objects or {}, _objects(setup)
    if missing := objects.keys() - saved.keys():
        raise CheckpointError(f"{resume.location} has no state for {', '.join(sorted(missing))}")
    zero_checkpoints.check_ranks(resume, setup.deepspeed.world_size)
    zero_checkpoints.load(setup.deepspeed, resume.entry)
    for name, each in objects.items():
        each.load_state_dict(saved[name])


def _objects(setup: Setup) -> dict[str, Any]:
    stateful = [each for each in setup.schedulers if hasattr(each, "state_dict")]
    return {**{f"scheduler {n}": each for n, each in enumerate(stateful)}, **setup.state}
