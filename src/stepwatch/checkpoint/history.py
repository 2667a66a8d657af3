"""A run's earlier checkpoints: marking them as suspect, and going back to one."""

import functools
from collections.abc import Collection, Sequence
from contextlib import suppress

from stepwatch.api.ranks import Ranks
from stepwatch.checkpoint.directory import CheckpointDirectory
from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.source import Source
from stepwatch.engine.waiting import patiently_on_rank_zero
from stepwatch.utils.errors import CheckpointError, describe
from stepwatch.utils.messages import some, warn


class History:
    """Call each method on all ranks, while no save is in progress."""

    def __init__(
        self, directories: Sequence[CheckpointDirectory], ranks: Ranks, run_id: str
    ) -> None:
        self._directories = directories
        self._resumable = [each for each in directories if not each.saver.weights_only]
        self._ranks = ranks
        self._run_id = run_id

    def distrust(self, since_step: int, reason: str) -> list[str]:
        def mark() -> list[str]:
            marked = []
            for directory in self._directories:
                try:
                    marked += directory.distrust(self._run_id, since_step, reason)
                except OSError as error:
                    warn(
                        f"could not mark the checkpoints from step {since_step} on in "
                        f"{directory.store.location()} as suspect ({describe(error)})"
                    )
            return marked

        for directory in self._directories:
            if directory.saved_step is not None and directory.saved_step >= since_step:
                directory.saved_step = None  # This step may have to be saved again.
        return patiently_on_rank_zero(self._ranks, mark)

    def trust(self, locations: Collection[str]) -> None:
        for directory in self._directories if self._ranks.rank == 0 else ():
            try:
                directory.trust(locations)
            except OSError as error:
                warn(
                    f"could not remove suspect.txt from {some(list(locations))} ({describe(error)})"
                )

    def restorable_steps(self) -> list[int]:
        def find() -> list[int]:
            with suppress(OSError):
                usable = (each.catalog.usable_steps(self._run_id) for each in self._resumable)
                return sorted({step for steps in usable for step in steps}, reverse=True)
            return []

        return patiently_on_rank_zero(self._ranks, find)

    def restore(self, step: int, source: Source) -> bool:
        def find(directory: CheckpointDirectory) -> str | None:
            with suppress(OSError):
                if step in directory.catalog.usable_steps(self._run_id):
                    return directory.catalog.find(self._run_id, step)
            return None

        found = None
        for directory in self._resumable:
            with suppress(CheckpointError):
                name = patiently_on_rank_zero(self._ranks, functools.partial(find, directory))
                if name and not directory.fetch(name):
                    found = Resume.of(directory.store, name)
                    break
        load = source.find_state(found) if found else None
        if self._ranks.gather(None if load else True) or load is None:
            return False
        load()
        return True

    def locate(self, directory: CheckpointDirectory, step: int, *, local: bool) -> str | None:
        """Return where a step's checkpoint is. With `local`, a remote one is fetched."""
        name = patiently_on_rank_zero(
            self._ranks, lambda: directory.catalog.find(self._run_id, step)
        )
        if not (name and local) or directory.is_local:
            return name and directory.store.location(name)
        if fault := directory.fetch(name):
            raise CheckpointError(f"cannot load {directory.store.location(name)}: {fault}")
        return str(directory.store.local_folder(name))
