"""Composer's own checkpoints: a save in a run with no saver, and reading one."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from composer.utils import dist

from stepwatch.core.clock import Clock
from stepwatch.core.errors import CheckpointError
from stepwatch.hosts.composer import internals
from stepwatch.hosts.trainer.naming import unused_name

# What Composer's own state holds beside tensors. Building one of these runs nothing else.
_INERT = {
    "collections.defaultdict",
    "collections.deque",
    "datetime.timedelta",
    "torch.torch_version.TorchVersion",
    *(f"composer.core.time.{name}" for name in ("Time", "TimeUnit", "Timestamp")),
    *(f"numpy.{name}" for name in ("dtype", "ndarray")),
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("_reconstruct", "scalar")
    ),
}


def check_runs_no_code(path: Path) -> None:
    """Composer unpickles whatever a file names, and this one was not the user's own choice."""
    if path.is_dir():
        return
    if names := sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - _INERT):
        raise CheckpointError(
            f"loading {path} would call {', '.join(names)}. If the run itself has saved these, "
            "allow them with torch.serialization.add_safe_globals."
        )


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    """To the trainer's `save_folder` if it has one, where `autoresume` will look."""
    if internals.own_saver(trainer) is not None:
        trainer.save_checkpoint_to_save_folder()
        return
    path = dist.all_gather_object(unused_name(run_dir, clock, ".pt"))[0]
    trainer.save_checkpoint(str(path).replace("{", "{{").replace("}", "}}"))


def stored_state(state: Any, key: str) -> dict[str, Any] | None:
    """Composer has loaded `load_path` before `attach` was called, and passed over our part."""
    if not (state.load_path and state.timestamp.batch.value):
        return None
    path = Path(str(state.load_path).replace("{run_name}", state.run_name).replace("{rank}", "0"))
    # Remote, archived and sharded ones are not read a second time.
    with contextlib.suppress(OSError, RuntimeError, KeyError):
        # As trusting as Composer has just been. With `mmap`, no weight is read.
        saved = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        return dict(saved["state"]["callbacks"][key]) or None
    return None
