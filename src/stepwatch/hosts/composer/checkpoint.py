"""Puts Composer's checkpoints through our commit, and makes a resume from them exact."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer import Event, Time, Timestamp
from composer.utils import dist

from stepwatch.api.clock import Clock
from stepwatch.api.host import Ranks
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.checkpoint.save_job import Payload
from stepwatch.hosts.common.attachment import Attachment, unused_name
from stepwatch.hosts.common.checkpoint import RankState, TorchSaving, check_before_loading
from stepwatch.hosts.composer import internals, support
from stepwatch.hosts.composer.events import Events
from stepwatch.hosts.composer.steps import Steps, is_after_last_batch
from stepwatch.utils.errors import CheckpointError

_RATIO = "scale_schedule_ratio"
_CHECKPOINT_AFTER = {
    Event.BATCH_END: Event.BATCH_CHECKPOINT,
    Event.EPOCH_END: Event.EPOCH_CHECKPOINT,
}


@dataclass(kw_only=True)
class ComposerState(RankState):
    previous: dict[str, int]
    """The trainer's previous timestamp. Evaluators are due by what has changed since."""
    fits: list[dict[str, int]]
    """`Fits.starts`."""
    owes_evaluation: str | None
    """The event whose evaluators were cut short, and must run again after a resume."""


class Fits:
    """`fit(duration=)` counts from the trainer's time, which a resume has moved on."""

    def __init__(self) -> None:
        self.starts: list[dict[str, int]] = []
        """The time at which each call began, in the process that first made it."""
        self.was_preempted = False
        self.has_loaded = False
        """Whether the trainer's time is that of a checkpoint which we have found."""
        self._calls = 0
        self._duration_before: Any = None
        self._only_scales = False

    def around_fit(self, state: Any, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`fit` replaces `max_duration` if it is given a duration, perhaps by a subclass."""
        self._duration_before = state.max_duration
        self._only_scales = kwargs.get("duration") is None and kwargs.get(_RATIO, 1) != 1
        return fit(*args, **kwargs)

    def begin(self, state: Any, entered: Any, saved: list[dict[str, int]]) -> bool:
        """Returns whether this call had ended before the checkpoint was saved.

        `entered` is the trainer's time before any load, and `saved` a checkpoint's `starts`.
        """
        index, self._calls = self._calls, self._calls + 1
        self.starts = saved or self.starts
        if index >= len(self.starts):
            self.starts.append(counters(entered))
        elif state.max_duration is not self._duration_before and not self._only_scales:
            total, unit = state.max_duration.value, state.max_duration.unit
            moved = entered.get(unit).value - Timestamp(**self.starts[index]).get(unit).value
            state.max_duration = Time(total - moved, unit)
        is_past = index + 1 < len(self.starts) and state.timestamp >= state.max_duration
        if not is_past:
            del self.starts[index + 1 :]
        return bool(is_past)


def load_newest(
    trainer: Any, manager: CheckpointManager, ranks: Ranks, fits: Fits, *, has_trained: bool
) -> ComposerState | None:
    """Returns this rank's own state, if the trainer goes on from a checkpoint of ours."""
    state, step = trainer.state, int(trainer.state.timestamp.batch)
    # Weights alone leave the step at 0, and are where the run began.
    given = state.load_path if step and not (has_trained or fits.has_loaded) else None
    is_searched = not step or _is_autoresumed(trainer) or fits.has_loaded
    found = manager.find_resume(searches=not has_trained) if is_searched else None
    if found and found.manifest.step >= step:
        check_before_loading(found, support.NAME, state.model)
        check_runs_no_code(found.entry)
        internals.load_checkpoint(trainer, found.entry)
        fits.has_loaded = True
    elif step:
        found = manager.find_resume(given, searches=False)
    manager.check_room(int(state.timestamp.batch))
    return ComposerState.read(found, ranks) if found else None


def _is_autoresumed(trainer: Any) -> bool:
    """That is no choice of the user's, and a preemption may have saved a later step."""
    saver, state = internals.own_saver(trainer), trainer.state
    if not (state.load_path and saver and saver.latest_filename):
        return False
    latest = Path(saver.latest_filename.format(state))
    return latest.resolve() == Path(state.load_path).resolve()


class Saving(TorchSaving):
    """Saves at Composer's checkpoint events, which follow its evaluations.

    Composer's own resume draws a shuffled epoch's order from other generators than the first run
    did. So the data and the generators are put back by hand.
    """

    def __init__(
        self,
        trainer: Any,
        attachment: Attachment,
        manager: CheckpointManager,
        steps: Steps,
        events: Events,
        resumed: ComposerState | None,
        fits: Fits,
    ) -> None:
        super().__init__(attachment.running, internals.device_of(trainer.state))
        self._trainer = trainer
        self._state = trainer.state
        self._attachment = attachment
        self._manager = manager
        self._fits = fits
        patches = attachment.patches
        self._position = DataPosition([trainer.state.dataloader], self._engine.run.warn)
        self._rest_of_epoch: Iterator[Any] | None = None
        self._evaluating_at: str | None = None
        self._rng_before_evaluation: dict[str, Any] | None = None
        """A run that is preempted while evaluators run needs these two to run them again."""

        steps.iterate = self._iterate
        patches.wrap(trainer, internals.RUN_EVALUATORS, self._around_evaluators)
        events.before(Event.EVAL_BEFORE_ALL, self._keep_generators)
        events.after(Event.BATCH_CHECKPOINT, self._after_batch)
        events.after(Event.EPOCH_CHECKPOINT, self._save_point)
        if resumed:
            internals.forget_generators(trainer)
            patches.set(trainer, "spin_dataloaders", False)
            events.after(Event.FIT_START, lambda: self._take_up(resumed))
        manager.start(self._engine, self)

    def rank_state(self) -> ComposerState:
        state = self._state
        return ComposerState(
            run=self._attachment.running_state(int(state.timestamp.batch)),
            rng=self._rng_before_evaluation or rng.capture(self._device),
            data=self._position.state_dict(),
            previous=counters(state.previous_timestamp or Timestamp()),
            fits=self._fits.starts,
            owes_evaluation=self._evaluating_at,
        )

    def capture(self, *, weights_only: bool) -> Payload:
        entry = "composer" if self._state.fsdp_sharded_state_dict_enabled else "composer.pt"

        def save(folder: Path, location: str) -> None:
            internals.write_checkpoint(self._state, folder / entry, weights_only=weights_only)

        return self._written_by_trainer(entry, save)

    def _iterate(self, loader: Any) -> Iterator[Any]:
        rest, self._rest_of_epoch = self._rest_of_epoch, None
        if rest is not None:
            return rest
        self._position.mark("iter")
        batches: Iterator[Any] = iter(loader)
        self._position.mark("first")
        return batches

    def _take_up(self, resumed: ComposerState) -> None:
        state, engine = self._state, self._engine
        with engine.stopwatch.paused():
            loaders = [each.dataloader.dataloader for each in state.evaluators]
            DataPosition(loaders, engine.run.warn).start_persistent_workers()
            if state.timestamp.batch_in_epoch.value:
                self._rest_of_epoch = self._find_place(resumed.data)
            else:
                self._position.between_epochs(resumed.data, exhausts=False)
        self.restore_rng(resumed)
        state.previous_timestamp = Timestamp(**resumed.previous)
        if resumed.owes_evaluation:
            event = Event(resumed.owes_evaluation)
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
        self._evaluating_at, self._rng_before_evaluation = event.value, None
        run_evaluators(event)
        self._evaluating_at = self._rng_before_evaluation = None

    def _keep_generators(self) -> None:
        self._rng_before_evaluation = rng.capture(self._device)

    def _after_batch(self) -> None:
        if not is_after_last_batch(self._state):
            self._save_point()

    def _save_point(self) -> None:
        self._manager.save_point(final=self._state.timestamp >= self._state.max_duration)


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
