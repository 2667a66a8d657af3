"""Puts Composer's checkpoints through our commit, and makes a resume from them exact."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from composer import Event, Time, Timestamp
from composer.utils import dist

from stepwatch.api.clock import Clock
from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import Checkpointer
from stepwatch.hosts.common.attachment import Session, unused_name
from stepwatch.hosts.common.checkpoint import TrainerPayload, check_before_loading, read_rank_state
from stepwatch.hosts.composer import internals, support
from stepwatch.hosts.composer.events import Events
from stepwatch.hosts.composer.steps import Steps, is_after_last_batch
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.patches import Patches

_CHECKPOINT_AFTER = {
    Event.BATCH_END: Event.BATCH_CHECKPOINT,
    Event.EPOCH_END: Event.EPOCH_CHECKPOINT,
}


class Fits:
    """`fit(duration=)` counts from the trainer's time, which a resume has moved on."""

    def __init__(self) -> None:
        self.starts: list[dict[str, int]] = []
        """The time at which each call began, in the process that first made it."""
        self.was_preempted = False
        self.has_loaded = False
        """Whether the trainer's time is that of a checkpoint which we have found."""
        self._calls = 0

    def begin(
        self, state: Any, entered: Any, saved: list[dict[str, int]], has_duration: bool
    ) -> bool:
        """Returns whether this call had ended before the checkpoint was saved.

        `entered` is the trainer's time before any load, and `saved` a checkpoint's `starts`.
        """
        index, self._calls = self._calls, self._calls + 1
        self.starts = saved or self.starts
        if index >= len(self.starts):
            self.starts.append(counters(entered))
        elif has_duration:
            total, unit = state.max_duration.value, state.max_duration.unit
            moved = entered.get(unit).value - Timestamp(**self.starts[index]).get(unit).value
            state.max_duration = Time(total - moved, unit)
        is_past = index + 1 < len(self.starts) and state.timestamp >= state.max_duration
        if not is_past:
            del self.starts[index + 1 :]
        return bool(is_past)


def load_newest(
    trainer: Any, checkpointer: Checkpointer, ranks: Ranks, fits: Fits, *, has_trained: bool
) -> dict[str, Any] | None:
    """Returns this rank's own state, if the trainer goes on from a checkpoint of ours."""
    state, step = trainer.state, int(trainer.state.timestamp.batch)
    # Weights alone leave the step at 0, and are where the run began.
    given = state.load_path if step and not (has_trained or fits.has_loaded) else None
    is_searched = not step or _is_autoresumed(trainer) or fits.has_loaded
    found = checkpointer.find_resume(searches=not has_trained) if is_searched else None
    if found and found.manifest.step >= step:
        check_before_loading(found, support.NAME, state.model)
        check_runs_no_code(found.entry)
        internals.load_checkpoint(trainer, found.entry)
        fits.has_loaded = True
    elif step:
        found = checkpointer.find_resume(given, searches=False)
    checkpointer.check_room(int(state.timestamp.batch))
    return read_rank_state(found, ranks) if found else None


def _is_autoresumed(trainer: Any) -> bool:
    """That is no choice of the user's, and a preemption may have saved a later step."""
    saver, state = internals.own_saver(trainer), trainer.state
    if not (state.load_path and saver and saver.latest_filename):
        return False
    latest = Path(saver.latest_filename.format(state))
    return latest.resolve() == Path(state.load_path).resolve()


class Saving:
    """Saves at Composer's checkpoint events, which follow its evaluations.

    Composer's own resume draws a shuffled epoch's order from other generators than the first run
    did. So the data and the generators are put back by hand.
    """

    def __init__(
        self,
        trainer: Any,
        session: Session,
        checkpointer: Checkpointer,
        steps: Steps,
        events: Events,
        patches: Patches,
        resumed: dict[str, Any] | None,
        fits: Fits,
    ) -> None:
        assert session.engine is not None
        self._trainer = trainer
        self._state = trainer.state
        self._session = session
        self._engine = session.engine
        self._checkpointer = checkpointer
        self._fits = fits
        self._device = internals.device_of(trainer.state)
        self._position = DataPosition([trainer.state.dataloader], self._engine.run.warn)
        self._rest_of_epoch: Iterator[Any] | None = None
        self._owed: dict[str, Any] = {}
        """While evaluators run: what a run that is preempted there needs to run them again."""

        steps.iterate = self._iterate
        patches.wrap(trainer, internals.RUN_EVALUATORS, self._around_evaluators)
        events.before(Event.EVAL_BEFORE_ALL, self._keep_generators)
        events.after(Event.BATCH_CHECKPOINT, self._after_batch)
        events.after(Event.EPOCH_CHECKPOINT, self._save_point)
        if resumed:
            internals.forget_generators(trainer)
            patches.set(trainer, "spin_dataloaders", False)
            events.after(Event.FIT_START, lambda: self._take_up(resumed))
        checkpointer.start(self._engine, self)

    def capture(self, *, weights_only: bool) -> TrainerPayload:
        state, previous = self._state, self._state.previous_timestamp or Timestamp()
        own = {
            "run": self._session.state(int(state.timestamp.batch)),
            "rng": rng.capture(self._device),
            "data": self._position.state_dict(),
            # Evaluators are due by what has changed since.
            "previous": counters(previous),
            "fits": self._fits.starts,
            "owes_evaluation": None,
            **self._owed,
        }
        entry = "composer" if state.fsdp_sharded_state_dict_enabled else "composer.pt"

        def save(folder: Path, location: str) -> None:
            internals.write_checkpoint(state, folder / entry, weights_only=weights_only)

        model, rank = wrappers.unwrap(state.model), self._engine.run.rank
        return TrainerPayload(
            model, save, host=support.NAME, entry=entry, rank=rank, rank_state=own
        )

    def weights_mark(self) -> object:
        return weights.mark(self._state.model)

    def pinned_steps(self) -> Sequence[int]:
        return ()

    def _iterate(self, loader: Any) -> Iterator[Any]:
        rest, self._rest_of_epoch = self._rest_of_epoch, None
        if rest is not None:
            return rest
        self._position.mark("iter")
        batches: Iterator[Any] = iter(loader)
        self._position.mark("first")
        return batches

    def _take_up(self, resumed: dict[str, Any]) -> None:
        state, engine = self._state, self._engine
        with engine.stopwatch.paused():
            loaders = [each.dataloader.dataloader for each in state.evaluators]
            DataPosition(loaders, engine.run.warn).start_persistent_workers()
            if state.timestamp.batch_in_epoch.value:
                self._rest_of_epoch = self._find_place(resumed["data"])
            else:
                self._position.between_epochs(resumed["data"], exhausts=False)
        if resumed["rng"]:
            rng.restore(resumed["rng"], self._device)
        state.previous_timestamp = Timestamp(**resumed["previous"])
        if resumed["owes_evaluation"]:
            event = Event(resumed["owes_evaluation"])
            getattr(self._trainer, internals.RUN_EVALUATORS)(event)
            if event in _CHECKPOINT_AFTER:
                self._trainer.engine.run_event(_CHECKPOINT_AFTER[event])

    def _find_place(self, saved: dict[str, Any]) -> Iterator[Any]:
        state, loader = self._state, self._state.dataloader
        epoch, done = int(state.timestamp.epoch), int(state.timestamp.batch_in_epoch)
        internals.set_epoch(loader, epoch)
        if "train" in state.dataset_resumption:  # The dataset has found its own place.
            rest = iter(loader)
        else:
            rest = self._position.within_epoch(
                saved, lambda: iter(loader), batches=done, epoch=epoch
            )
        length = state.dataloader_len
        return itertools.islice(rest, None if length is None else max(0, int(length) - done))

    def _around_evaluators(self, run_evaluators: Callable[[Event], None], event: Event) -> None:
        self._owed = {"owes_evaluation": event.value}
        run_evaluators(event)
        self._owed = {}

    def _keep_generators(self) -> None:
        self._owed["rng"] = rng.capture(self._device)

    def _after_batch(self) -> None:
        if not is_after_last_batch(self._state):
            self._save_point()

    def _save_point(self) -> None:
        self._checkpointer.save_point(final=self._state.timestamp >= self._state.max_duration)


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


def counters(timestamp: Any) -> dict[str, int]:
    return {name: each for name, each in timestamp.state_dict().items() if isinstance(each, int)}
