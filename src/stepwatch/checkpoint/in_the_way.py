"""Checkpoints that are in the way of a run that starts before their step."""

from collections.abc import Sequence
from pathlib import Path

from stepwatch.checkpoint.directory import CheckpointDirectory
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.run_folder import layout
from stepwatch.utils.errors import CheckpointExistsError
from stepwatch.utils.messages import some, warn


def check_room(directories: Sequence[CheckpointDirectory], step: int) -> None:
    """Refuse to start if the run could overwrite checkpoints from later steps. On rank 0 only."""
    for directory in directories:
        if directory.saver.overwrite or not (step or directory.saver.save_folder):
            continue
        entries = [e for e in directory.store.entries() if e.manifest and e.manifest.step > step]
        # Unusable ones do not count: `latest_checkpoint` skips them and returns an older one.
        if any(directory.store.is_usable(entry) for entry in entries):
            later = [entry.name for entry in entries]
            raise CheckpointExistsError(
                f"{directory.store.location()} has checkpoints from after step {step}, where this "
                f"run starts: {some(later, 8)}. Use another save_folder, or overwrite=True."
            )


def move_aside(directory: CheckpointDirectory, run_dir: Path) -> None:
    """Move an earlier run's checkpoints to `earlier/`, next to its records. On rank 0 only."""
    store = directory.store
    entries = [] if directory.saver.save_folder else store.entries()
    if not entries or not isinstance(store, LocalStore):
        return
    home = max(run_dir.glob(f"{layout.EARLIER}/*"), default=None)
    if home is None or (home / store.root.name).exists():
        home = layout.next_numbered(run_dir / layout.EARLIER)
    target = home / store.root.name
    target.mkdir(parents=True)
    names = {entry.name for entry in entries}
    links = [
        path for path in store.root.iterdir() if path.is_symlink() and str(path.readlink()) in names
    ]
    # Oldest first: if this is interrupted, a resume still finds the newest.
    for path in [*links, *(store.root / entry.name for entry in reversed(entries))]:
        path.rename(target / path.name)
    warn(f"the checkpoints of an earlier run were moved to {target}")
