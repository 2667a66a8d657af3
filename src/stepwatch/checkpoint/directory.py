"""One saver's folder of checkpoints, during one launch."""

import functools
import itertools
import math
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stepwatch.api.ranks import Ranks
from stepwatch.api.schedules import Never
from stepwatch.checkpoint import naming, retention, transfer
from stepwatch.checkpoint.catalog import EVALUATION_CUT, Catalog
from stepwatch.checkpoint.disks import Disks
from stepwatch.checkpoint.manifest import (
    DELIVERED_WEIGHTS,
    MANIFEST,
    SCORED_WEIGHTS,
    Ending,
    Manifest,
)
from stepwatch.checkpoint.offers import Offers
from stepwatch.checkpoint.save_job import Payload, SaveJob, retried
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.locations import open_store
from stepwatch.checkpoint.storage.store import Entry, Store, Unreachable
from stepwatch.checkpoint.unsent import Unsent
from stepwatch.engine.engine import Engine
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.plan import Plan
from stepwatch.engine.waiting import patiently_on_rank_zero
from stepwatch.run_folder import layout
from stepwatch.run_folder.readers import latest_value
from stepwatch.utils.errors import CheckpointError, ConfigError, describe
from stepwatch.utils.messages import warn


class Score(NamedTuple):
    """A step's value of `monitor`."""

    step: int
    value: float
    write_weights: Callable[[Path], None] | None = None
    """Writes the weights that were scored, if they are not those that train."""


class CheckpointDirectory:
    """Names, commits and deletes one saver's checkpoints.

    Only rank 0 lists and commits. Every rank writes, uploads and verifies some of the files.
    """

    def __init__(
        self,
        saver: CheckpointSaver,
        plan: Plan,
        ranks: Ranks,
        number: int,
        home: str = layout.CHECKPOINTS,
    ) -> None:
        """`home` is the subfolder of the run folder to use if the saver has no `save_folder`."""
        self.saver = saver
        values = naming.folder_values(plan.name, ranks.world_size)
        folder = saver.save_folder and str(saver.save_folder).format_map(values)
        self.store = open_store(folder or plan.folder / home, plan.folder / f".transfer-{number}")
        self._offers = Offers(self.store, saver)
        self.catalog = Catalog(self.store, saver, self._offers.uploads)
        self.saved_step: int | None = None
        self.keep = saver.num_checkpoints_to_keep
        self._ranks = ranks
        self.unsent = Unsent(plan.folder, self.store, saver)
        self._resumes, self._has_caught_up = plan.resume, False
        self._unlock: Callable[[], None] | None = None
        self.needs = retention.Needs()
        self._unwritten: dict[str, Score] = {}
        self._pointer: str | None = None
        self._unfinished: set[str] = set()
        """The names of this launch's unfinished saves and deletions, which may have left files."""
        self._sequence = 0
        self._disks: Disks | None = None

    def lock(self) -> None:
        """Lock the folder against other jobs, and clean up after a killed one. On rank 0 only."""
        if self._unlock is None:
            try:
                self._unlock = self.store.lock()
                self.catalog.is_locked = True
                self.store.clear_leftovers()
                self._has_caught_up = self._resumes and self.unsent.catch_up()
                if not self.is_local:
                    self.catalog.entries()
            except OSError as error:
                raise CheckpointError(f"cannot use {self.store.location()}: {error}") from None

    def save(
        self, engine: Engine, payload: Payload, settings: Mapping[str, Any], score: Score | None
    ) -> SaveJob:
        saver, values = self.saver, naming.name_values(engine.run)
        self.saved_step = engine.clock.step
        self._name_pointer(values)
        disks, reserve = self.disks(), functools.partial(self._reserve, engine, values)
        name, sequence, token = patiently_on_rank_zero(self._ranks, reserve)
        manifest = Manifest(
            run_id=engine.outputs.run_id,
            sequence=sequence,
            step=engine.clock.step,
            time=time.time(),
            world_size=self._ranks.world_size,
            weights_only=saver.weights_only,
            id=token,
            settings=dict(settings),
            **payload.about,
        )
        artifact = saver.artifact_name and saver.artifact_name.format_map(values).lstrip("/")
        if artifact and engine.outputs.takes_files and not disks.are_one:
            engine.run.warn("sinks get no checkpoints, since no node has all of their files")
            artifact = None
        is_cut = engine.is_evaluating
        own_score = score if score and score.step == manifest.step else None

        def commit(staged: Path, is_healthy: bool, sent: Container[str]) -> str:
            nonlocal name
            # Never overwrite finite weights.
            if not is_healthy and self.store.can_replace() and self.store.has(name):
                name = f"{name}-{token[:8]}"
            # Before the commit, or a kill could leave the best checkpoint without its score.
            retried(
                lambda: self._annotate(LocalStore(staged.parent), staged.name, own_score, is_cut)
            )
            try:
                files = retried(lambda: self.store.commit(staged, name, sent))
            except Unreachable as error:
                if not (disks.are_one and is_healthy):
                    raise
                kept = self.unsent.keep(staged, name, manifest.run_id)
                raise Unreachable(f"{error}; it is kept in {kept} for the next launch") from None
            finally:
                self._forget(name)
            if is_healthy:
                with suppress(OSError):  # The next save or launch tries again.
                    self.unsent.catch_up()
            committed = Manifest.decode((files / MANIFEST).read_bytes(), name)
            self.catalog.add(Entry(name, committed))
            self._unfinished.discard(name)
            if artifact and engine.outputs.takes_files:
                self._offers.add(engine.outputs, name, artifact, files, is_staged=files == staged)
            # However fast it was uploaded, `on_checkpoint` must still find it.
            self.apply_retention(engine.outputs.run_id, spare=name)
            return self.store.location(name)

        return SaveJob(
            payload, manifest, self._ranks, store=self.store, name=name, disks=disks, commit=commit
        )

    def disks(self) -> Disks:
        """Find out which ranks share the folder that files are written to. Call on all ranks."""
        if self._disks is None:
            if self._ranks.world_size > 1:
                patiently_on_rank_zero(self._ranks, self.lock)
            folder = self.store.staging("").parent
            disks = Disks.find(folder, self._ranks)
            if self.is_local and not disks.are_one:
                raise CheckpointError(
                    f"rank {disks.groups[1][0]} cannot see what rank 0 writes to {folder}. "
                    "Checkpoints need a folder that all ranks share, or a remote save_folder."
                )
            self._disks = disks
            self._clear_own_scratch()
            self._ranks.barrier()
        return self._disks

    def fetch(self, name: str) -> str | None:
        """Bring a checkpoint to `store.local_folder`, and describe any damage. On all ranks."""
        disks = Disks.shared_by(self._ranks) if self.is_local else self.disks()
        return transfer.fetch(self.store, name, self._ranks, disks)

    def would_be_best(self, run_id: str, score: float) -> bool:
        new = retention.Candidate("", sys.maxsize, True, retention.as_loss(score, self.saver.mode))
        try:
            return new in retention.best(
                [*self.catalog.candidates(run_id), new], self.saver.keep_best
            )
        except OSError:  # The store is unreachable. Try to save, which reports it if it lasts.
            return True

    def add_score(self, run_id: str, score: Score) -> None:
        """Score a checkpoint that is already committed. Until that works, none is deleted."""
        with self.catalog.mutex:
            if name := self.catalog.find(run_id, score.step):
                self._unwritten[name] = score

    def complete_newest(self, engine: Engine, run_dir: Path) -> None:
        """After a resume, do what a kill or an outage left undone: its score, and `latest`."""
        run_id = engine.outputs.run_id
        if self._has_caught_up:
            self._name_pointer(naming.name_values(engine.run))
            self.apply_retention(run_id, deletes=False)
        newest = next(iter(self.catalog.candidates(run_id)), None) if self.saver.monitor else None
        if newest and newest.loss is None:
            value = latest_value(run_dir, newest.step, str(self.saver.monitor))
            if value is not None and math.isfinite(value):
                self.add_score(run_id, Score(newest.step, value))
                self.apply_retention(run_id, deletes=False)

    def mark_ending(
        self, run_id: str, ending: Ending, delivered: Callable[[Path], None] | None
    ) -> None:
        if newest := self.catalog.newest(run_id):
            name, manifest, _ = newest
            if delivered and manifest and manifest.step == ending.step:
                self.store.put_file(f"{name}/{DELIVERED_WEIGHTS}", delivered)
            self.store.mark_ending(name, ending)

    def apply_retention(self, run_id: str, spare: str = "", *, deletes: bool = True) -> None:
        """Record the scores, move `latest`, and only then delete. An error here only warns."""
        try:
            with self.catalog.mutex:
                for name, score in list(self._unwritten.items()):
                    self.catalog.forget_notes(name)
                    if self.store.has(name):
                        self._annotate(self.store, name, score, False)
                    del self._unwritten[name]
                saved = self.catalog.candidates(run_id)
                keep = self.keep if deletes else -1
                expired = retention.to_delete(saved, keep, self.saver.keep_best, self.needs)
                expired = [name for name in expired if name != spare]
                if self._pointer:
                    kept = (c.name for c in saved if c.name not in expired and not c.is_suspect)
                    self.store.point(self._pointer, next(kept, None))
                for name in expired:
                    self._forget(name)
                    self._unfinished.add(name)
                    self.store.delete(name)
                    self._unfinished.remove(name)
                    self._offers.uploads.pop(name, None)
        except Exception as error:
            warn(
                f"could not clean up {self.store.location()} ({describe(error)}). Until that "
                "works, old checkpoints may stay, and the link to the latest may name an older one."
            )

    def distrust(self, run_id: str, since_step: int, reason: str) -> list[str]:
        """Mark the checkpoints from this step on as suspect, and return their locations."""
        self.unsent.distrust(run_id, since_step)
        with self.catalog.mutex:
            names = retention.to_distrust(self.catalog.candidates(run_id), since_step, self.needs)
            for name in names:
                self.catalog.forget_notes(name)
                retried(functools.partial(self.store.mark_suspect, name, reason))
        if names:
            self.apply_retention(run_id)
        return [self.store.location(name) for name in names]

    def trust(self, locations: Collection[str]) -> None:
        with self.catalog.mutex:
            for name in (each.rpartition("/")[2] for each in locations):
                if self.store.location(name) in locations:
                    self.catalog.forget_notes(name)
                    retried(functools.partial(self.store.unmark_suspect, name))

    def close(self, outputs: Outputs | None) -> None:
        self._clear_own_scratch()
        if self._unlock is None:
            return
        if outputs is None or self.saved_step is None:
            self._release_lock()
            return

        def release() -> None:
            try:
                self.apply_retention(outputs.run_id)
            finally:
                self._release_lock()

        if self._offers.uploads:
            outputs.after_sinks(release)
        else:
            release()

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalStore)

    def _name_pointer(self, values: Mapping[str, object]) -> None:
        pattern = self.saver.latest_filename
        self._pointer = pattern and pattern.format_map(values)

    def _clear_own_scratch(self) -> None:
        """On its own disk, rank 0 does this as it takes and releases the lock."""
        if self._disks and self._disks.is_leader and self._ranks.rank and not self.is_local:
            shutil.rmtree(self.store.staging("").parent, ignore_errors=True)

    def _release_lock(self) -> None:
        unlock, self._unlock = self._unlock, None
        self.catalog.is_locked = False
        if unlock:
            unlock()

    def _annotate(self, store: Store, name: str, score: Score | None, is_cut: bool) -> None:
        if score and score.write_weights:
            store.put_file(f"{name}/{SCORED_WEIGHTS}", score.write_weights)
        if self.saver.monitor and score:
            store.add_score(name, self.saver.monitor, score.value)
        elif self.saver.monitor and is_cut:
            store.add_score(name, EVALUATION_CUT, 1)

    def _forget(self, name: str) -> None:
        with self.catalog.mutex:
            self.catalog.forget(name)
            self._unwritten.pop(name, None)

    def _reserve(self, engine: Engine, values: dict[str, object]) -> tuple[str, int, str]:
        """Return a name that is safe to use, the next sequence number, and a staging token."""
        wanted, token = self.saver.filename.format_map(values), uuid.uuid4().hex

        def reserve() -> tuple[str, int, str]:
            self.lock()
            if self._pointer:
                self.store.free_pointer(self._pointer)
            entries = self.catalog.known_entries()
            newest = max((e.manifest.sequence for e in entries if e.manifest), default=0)
            names = itertools.chain([wanted], (f"{wanted}-v{n}" for n in itertools.count(1)))
            name = next(n for n in names if self._may_use_name(n, entries, engine.outputs.run_id))
            self._sequence = max(newest, self._sequence) + 1
            self._unfinished.add(name)
            return name, self._sequence, token

        try:
            return retried(reserve) if self._unlock else reserve()
        except OSError:
            # The store is unreachable. Save anyway: the save reports the error if it persists.
            return f"{wanted}-{token[:8]}", time.time_ns(), token

    def _may_use_name(self, name: str, entries: Sequence[Entry], run_id: str) -> bool:
        if not self.store.can_replace():
            return not (self.catalog.has_seen(name) or name in self._unfinished)
        if not self.store.has(name):
            return True
        entry = next((each for each in entries if each.name == name), None)
        if entry is None:
            return False
        if entry.manifest is None:
            return True
        if name in self.catalog.skipped:  # A suspect one may still have the best score.
            return not (self.store.suspicion(name) and self.store.scores(name))
        if entry.manifest.run_id != run_id:
            return self.saver.overwrite
        best = retention.best(self.catalog.candidates(run_id), self.saver.keep_best)
        is_best = name in [each.name for each in best]
        return (
            not is_best
            and entry.manifest.step not in self.needs.pinned
            and entry.manifest.weights_only == self.saver.weights_only
        )


def directories_for(plan: Plan, ranks: Ranks) -> list[CheckpointDirectory]:
    """Return each saver's folder. If all are weights-only, the last is one for requested saves."""
    savers = [each for each in plan.callbacks if isinstance(each, CheckpointSaver)]
    directories = [CheckpointDirectory(saver, plan, ranks, n) for n, saver in enumerate(savers)]
    locations = [each.store.location() for each in directories]
    if len(set(locations)) < len(locations):
        raise ConfigError("each CheckpointSaver needs a save_folder of its own")
    if all(saver.weights_only for saver in savers):
        is_taken = str(plan.folder / layout.CHECKPOINTS) in locations
        home = layout.RESUMABLE if is_taken else layout.CHECKPOINTS
        unscheduled = CheckpointSaver(save_interval=Never())
        directories.append(CheckpointDirectory(unscheduled, plan, ranks, len(savers), home))
    return directories
