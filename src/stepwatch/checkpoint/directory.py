"""One saver's folder, for one start of a run."""

import functools
import itertools
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path

from stepwatch.api.host import Ranks
from stepwatch.checkpoint import naming, retention
from stepwatch.checkpoint.manifest import Manifest
from stepwatch.checkpoint.save_job import Payload, SaveJob, retried
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.checkpoint.storage.locations import open_store
from stepwatch.checkpoint.storage.store import Entry
from stepwatch.engine.engine import Engine
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.plan import Plan
from stepwatch.run_folder import layout
from stepwatch.utils.errors import CheckpointError, CheckpointExistsError, describe
from stepwatch.utils.messages import some, warn

_EVALUATION_CUT = "stepwatch/evaluation_cut"


class CheckpointDirectory:
    """Only rank 0 looks into the folder or changes it; the others only add to a staged save."""

    def __init__(
        self,
        saver: CheckpointSaver,
        plan: Plan,
        ranks: Ranks,
        number: int,
        home: str = layout.CHECKPOINTS,
    ) -> None:
        """`home` is its place in the run folder, unless the saver names another."""
        self.saver = saver
        values = naming.folder_values(plan.name, ranks.world_size)
        folder = saver.save_folder and str(saver.save_folder).format_map(values)
        self.store = open_store(folder or plan.folder / home, plan.folder / f".transfer-{number}")
        self.passed_over: set[str] = set()
        """Checkpoints that the resume found damaged."""
        self.saved_step: int | None = None
        self.keep = saver.num_checkpoints_to_keep
        self._ranks = ranks
        self._unlock: Callable[[], None] | None = None
        self._uploads: dict[str, futures.Future[bool]] = {}
        self.pinned: Sequence[int] = ()
        self._doubted_since: int | None = None
        self._pointer: str | None = None
        self._is_shared = ranks.world_size == 1
        self._changing = threading.RLock()

    def take_over(self) -> None:
        """On rank 0: keep other jobs out, and clear what a killed one left."""
        if self._unlock is None:
            try:
                self._unlock = self.store.lock()
                self.store.clear_leftovers()
            except OSError as error:
                raise CheckpointError(f"cannot use {self.store.location()}: {error}") from None

    def save(self, engine: Engine, payload: Payload, pinned: Sequence[int]) -> SaveJob:
        saver, values = self.saver, naming.name_values(engine.run)
        self.saved_step, self.pinned = engine.clock.step, pinned
        self._doubted_since = engine.run.health.doubted_since
        name, sequence, token = self._ranks.on_rank_zero(lambda: self._reserve(engine, values))
        manifest = Manifest(
            run_id=engine.outputs.run_id,
            sequence=sequence,
            step=engine.clock.step,
            time=time.time(),
            world_size=self._ranks.world_size,
            weights_only=saver.weights_only,
            **payload.about,
        )
        self._pointer = saver.latest_filename and saver.latest_filename.format_map(values)
        artifact = saver.artifact_name and saver.artifact_name.format_map(values).lstrip("/")
        score, cuts_evaluation = saver.score, engine.is_evaluating

        def commit(staged: Path, is_healthy: bool) -> str:
            nonlocal name
            if not is_healthy and self.store.has(name):  # It may be the last healthy one.
                name = f"{name}-{token[:8]}"
            files = retried(lambda: self.store.commit(staged, name))
            self.passed_over.discard(name)
            if cuts_evaluation and saver.monitor:
                self.store.add_score(name, _EVALUATION_CUT, 1)
            if artifact and engine.outputs.takes_files:
                self._offer(engine.outputs, name, artifact, files, is_staged=files == staged)
            self.tidy(engine.outputs.run_id, score)
            return self.store.location(name)

        location = self.store.location(name)
        return SaveJob(
            payload,
            manifest,
            self._ranks,
            staged=self.store.staging(token),
            location=location,
            commit=commit,
        )

    def check_shared(self) -> None:
        """On all ranks, before days of training depend on it."""
        if self._is_shared:
            return

        def leave_probe() -> str:
            self.take_over()
            probe = self.store.staging(uuid.uuid4().hex)
            probe.mkdir(parents=True)
            return str(probe)

        probe = Path(self._ranks.on_rank_zero(leave_probe))
        blind = self._ranks.gather(None if _appears(probe) else True)
        if self._ranks.rank == 0:
            probe.rmdir()
        if blind:
            raise CheckpointError(
                f"rank {min(blind)} cannot see what rank 0 writes to {probe.parent}. "
                "Checkpoints need a folder that all ranks share."
            )
        self._is_shared = True

    def would_be_best(self, run_id: str, score: float) -> bool:
        candidate = retention.Held("", sys.maxsize, True, self._loss(score))
        return candidate in retention.best([*self._held(run_id), candidate], self.saver.keep_best)

    def find(self, run_id: str, step: int) -> str | None:
        return next(
            (e.name for e in self._own(run_id) if e.manifest and e.manifest.step == step), None
        )

    def tidy(self, run_id: str, score: tuple[int, float] | None) -> None:
        """Note the score, move `latest`, and only then delete. A fault here costs no checkpoint."""
        saver = self.saver
        try:
            with self._changing:
                if saver.monitor and score and (name := self.find(run_id, score[0])):
                    self.store.add_score(name, saver.monitor, score[1])
                held = self._held(run_id)
                doomed = retention.expendable(
                    held, self.keep, saver.keep_best, self.pinned, self._doubted_since
                )
                if self._pointer:
                    fit = (h.name for h in held if h.name not in doomed and not h.is_suspect)
                    self.store.point(self._pointer, next(fit, None))
                for name in doomed:
                    self.store.delete(name)
                    self._uploads.pop(name, None)
        except Exception as error:
            warn(f"could not tidy {self.store.location()} ({describe(error)})")

    def distrust(self, run_id: str, since_step: int, reason: str) -> list[str]:
        """Mark the checkpoints from this step on, and return where they are."""
        names = [e.name for e in self._own(run_id) if e.manifest and e.manifest.step >= since_step]
        with self._changing:
            for name in names:
                retried(functools.partial(self.store.mark_suspect, name, reason))
        if names:
            self.tidy(run_id, None)
        return [self.store.location(name) for name in names]

    def close(self, outputs: Outputs | None) -> None:
        unlock, self._unlock = self._unlock, None
        if unlock is None:
            return
        if outputs is None or self.saved_step is None:
            unlock()
            return

        def let_go() -> None:
            try:
                self.tidy(outputs.run_id, self.saver.score)
            finally:
                unlock()

        if self._uploads:
            outputs.after_sinks(let_go)
        else:
            let_go()

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalStore)

    def _offer(
        self, outputs: Outputs, name: str, artifact: str, files: Path, *, is_staged: bool
    ) -> None:
        """No save waits for a sink. A staged folder would be removed, so it becomes the sinks'."""
        if is_staged:
            files = files.rename(files.with_name(f"offered-{files.name}"))
        if upload := outputs.offer_file(artifact, files):
            self._uploads[name] = upload
            if is_staged:
                upload.add_done_callback(lambda _: shutil.rmtree(files, ignore_errors=True))

    def _reserve(self, engine: Engine, values: dict[str, object]) -> tuple[str, int, str]:
        """A name that is safe to take, the next sequence number, and a staging token."""
        wanted, token = self.saver.filename.format_map(values), uuid.uuid4().hex

        def look() -> tuple[str, int, str]:
            self.take_over()
            entries = self.store.entries()
            newest = max((e.manifest.sequence for e in entries if e.manifest), default=0)
            names = itertools.chain(
                [wanted], (f"{wanted}-v{number}" for number in itertools.count(1))
            )
            return (
                next(n for n in names if self._may_take(n, entries, engine.outputs.run_id)),
                newest + 1,
                token,
            )

        try:
            return retried(look) if self._unlock else look()
        except OSError:
            # The store is out of reach. The save goes on, and reports that if it lasts.
            return f"{wanted}-{token[:8]}", time.time_ns(), token

    def _may_take(self, name: str, entries: Sequence[Entry], run_id: str) -> bool:
        if not self.store.has(name):
            return True
        entry = next((each for each in entries if each.name == name), None)
        if entry is None or not self.store.can_replace():
            return False
        if name in self.passed_over or entry.manifest is None:
            return True
        if entry.manifest.run_id != run_id:
            return self.saver.overwrite
        best = retention.best(self._held(run_id), self.saver.keep_best)
        is_best = name in [each.name for each in best]
        return (
            not is_best
            and entry.manifest.step not in self.pinned
            and entry.manifest.weights_only == self.saver.weights_only
        )

    def _own(self, run_id: str) -> list[Entry]:
        return [
            entry
            for entry in self.store.entries()
            if entry.manifest
            and entry.manifest.run_id == run_id
            and entry.manifest.weights_only == self.saver.weights_only
            and entry.name not in self.passed_over
        ]

    def _held(self, run_id: str) -> list[retention.Held]:
        held = []
        for name, manifest, _ in self._own(run_id):
            assert manifest is not None
            monitor, upload = self.saver.monitor, self._uploads.get(name)
            scores = self.store.scores(name) if monitor else {}
            score = scores.get(monitor or "")
            is_suspect = self.store.suspicion(name) is not None
            held.append(
                retention.Held(
                    name,
                    manifest.step,
                    manifest.healthy and not is_suspect,
                    None if score is None else self._loss(score),
                    is_unranked=score is None and _EVALUATION_CUT in scores,
                    is_uploading=upload is not None and not upload.done(),
                    is_uploaded=upload is not None and upload.done() and upload.result(),
                    is_suspect=is_suspect,
                )
            )
        return held

    def _loss(self, score: float) -> float:
        return score if self.saver.mode == "min" else -score


def _appears(path: Path) -> bool:
    """A network file system may take a moment."""
    for _ in range(50):
        if path.exists():
            return True
        time.sleep(0.2)
    return False


def check_room(directories: Sequence[CheckpointDirectory], step: int) -> None:
    """On rank 0. Refuses to start before checkpoints that the run would overwrite."""
    for directory in directories:
        if directory.saver.overwrite or not (step or directory.saver.save_folder):
            continue
        entries = [e for e in directory.store.entries() if e.manifest and e.manifest.step > step]
        # The others are why `latest_checkpoint` may have chosen an older one.
        if any(directory.store.is_sound(entry) for entry in entries):
            later = [entry.name for entry in entries]
            raise CheckpointExistsError(
                f"{directory.store.location()} has checkpoints from after step {step}, where this "
                f"run starts: {some(later, 8)}. Use another save_folder, or overwrite=True."
            )


def move_aside(directory: CheckpointDirectory, run_dir: Path) -> None:
    """On rank 0. In the run folder, an earlier run's checkpoints follow its records."""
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
    # Oldest first: if this is cut short, a resume still finds the newest.
    for path in [*links, *(store.root / entry.name for entry in reversed(entries))]:
        path.rename(target / path.name)
    warn(f"the checkpoints of an earlier run were moved to {target}")
