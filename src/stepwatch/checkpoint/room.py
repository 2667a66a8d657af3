"""Makes room for a run that does not go on from the folder's newest checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from stepwatch.checkpoint.keeper import Keeper
from stepwatch.checkpoint.local import LocalStore
from stepwatch.core.errors import CheckpointExistsError
from stepwatch.core.folder import layout
from stepwatch.core.notices import warn
from stepwatch.core.wording import some


def check_room(keepers: Sequence[Keeper], step: int) -> None:
    """On rank 0. Refuses to start before checkpoints that the run would overwrite."""
    for keeper in keepers:
        if keeper.saver.overwrite or not (step or keeper.saver.save_folder):
            continue
        entries = [e for e in keeper.store.entries() if e.manifest and e.manifest.step > step]
        # The others are why `latest_checkpoint` may have chosen an older one.
        if any(keeper.store.is_sound(entry) for entry in entries):
            later = [entry.name for entry in entries]
            raise CheckpointExistsError(
                f"{keeper.store.location()} has checkpoints from after step {step}, where this "
                f"run starts: {some(later, 8)}. Use another save_folder, or overwrite=True."
            )


def move_aside(keeper: Keeper, run_dir: Path) -> None:
    """On rank 0. In the run folder, an earlier run's checkpoints follow its records."""
    store = keeper.store
    entries = [] if keeper.saver.save_folder else store.entries()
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
    # Oldest first: if this is cut short, a resume still finds the newest.
    for path in [*links, *(store.root / entry.name for entry in reversed(entries))]:
        path.rename(target / path.name)
    warn(f"the checkpoints of an earlier run were moved to {target}")
