"""Shares the reading of a checkpoint between the ranks. Call everything here on all ranks."""

import functools
from collections.abc import Mapping

from stepwatch.api.ranks import Ranks
from stepwatch.checkpoint.disks import Disks
from stepwatch.checkpoint.save_job import retried
from stepwatch.checkpoint.storage.store import Entry, Store
from stepwatch.engine.waiting import patiently, patiently_on_rank_zero
from stepwatch.utils.errors import CheckpointError, describe


def fetch(store: Store, name: str, ranks: Ranks, disks: Disks) -> str | None:
    """Verify a checkpoint, and bring it to `local_folder` on every disk. Describe any damage."""

    def list_files() -> Mapping[str, Mapping[str, int] | None]:
        try:
            return retried(lambda: store.files_to_fetch(store.entry(name) or Entry(name, None)))
        except OSError as error:
            raise CheckpointError(f"cannot read {store.location(name)} ({error})") from None

    def fetch_share() -> str | None:
        sizes = {path: recorded["bytes"] if recorded else 0 for path, recorded in files.items()}
        for path in disks.share(sizes):
            if fault := retried(functools.partial(store.fetch_file, name, path, files[path])):
                return fault
        return None

    files = patiently_on_rank_zero(ranks, list_files)
    if not files:
        return "its manifest is gone"
    outcome = patiently(ranks, fetch_share)
    error = outcome.exception()
    if errors := ranks.gather(error and describe(error)):
        raise CheckpointError(f"cannot read {store.location(name)} ({min(errors.items())[1]})")
    return min(ranks.gather(outcome.result()).items(), default=(0, None))[1]
