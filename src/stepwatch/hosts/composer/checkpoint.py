"""Saves Composer's checkpoints through stepwatch's commit, and resumes from them exactly."""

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
from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import data_settings, rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.backends.torch.state.hyperparameters import Hyperparameters
from stepwatch.checkpoint import settings
from stepwatch.checkpoint.manager import CheckpointManager
from stepwatch.checkpoint.save_job import Payload
from stepwatch.hosts.common.attachment import Attachment, unused_name
from stepwatch.hosts.common.checkpoint import (
    RankState,
    TorchSaving,
    check_before_loading,
    find_place,
    prepare_optimizers,
    reapply,
)
from stepwatch.hosts.composer import internals, support
from stepwatch.hosts.composer.steps import Events, Steps, is_after_last_batch
from stepwatch.utils.errors import CheckpointError

_RATIO = "scale_schedule_ratio"
_CHECKPOINT_AFTER = {
    Event.BATCH_END: Event.BATCH_CHECKPOINT,
    Event.EPOCH_END: Event.EPOCH_CHECKPOINT,
}
# The classes in Composer's own state, apart from tensors. Unpickling them runs no other code.
_SAFE = {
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


@dataclass(kw_only=True)
class ComposerState(RankState):
    previous: dict[str, int]
    """The trainer's previous timestamp, which decides whether an evaluator is due."""
    fits: list[dict[str, int]]
    """`FitCalls.starts`."""
    owes_evaluation: str | None
    """The event whose evaluators were interrupted, and must run again after a resume."""


class FitCalls:
    """Lets a script that calls `fit` several times resume in the right call.

    `fit(duration=)` counts from the trainer's timestamp, which a resume has already advanced.
    """

    def __init__(self) -> None:
        self.starts: list[dict[str, int]] = []
        """The timestamp at which each call began, in the launch that first made the call."""
        self.was_preempted = False
        self.has_loaded = False
        """Whether the trainer's timestamp comes from a checkpoint that stepwatch has loaded."""
        self.asked: Hyperparameters | None = None
        self._calls = 0
        self._duration_before: Any = None
        self._only_scales = False

    def around_fit(self, state: Any, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Remember `max_duration`, to tell whether `fit` or a subclass sets a new duration."""
        self._duration_before = state.max_duration
        self._only_scales = kwargs.get("duration") is None and kwargs.get(_RATIO, 1) != 1
        return fit(*args, **kwargs)

    def begin(self, state: Any, entered: Any, saved: list[dict[str, int]]) -> bool:
        """Start a call, and return whether it had already ended when the checkpoint was saved.

        `entered` is the trainer's timestamp before any load, and `saved` is a checkpoint's
        `starts`.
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
    trainer: Any, attachment: Attachment, ranks: Ranks, fits: FitCalls
) -> ComposerState | None:
    """Resume from a stepwatch checkpoint, if one applies, and return this rank's state."""
    state, step = trainer.state, int(trainer.state.timestamp.batch)
    has_trained, asked = attachment.has_trained, fits.asked
    if asked is None:  # A run's settings are those of its first `fit`.
        # After Composer's own load, the optimizers no longer show what the script asks for.
        asked = fits.asked = Hyperparameters(
            *([], []) if step else (state.optimizers, state.schedulers)
        )
        attachment.ask({**_settings(state, ranks, is_used=bool(step)), **asked.settings})
        if not step:
            attachment.choose_folder(ranks, weights.mark(state.model))
    manager = attachment.open_checkpoints(ranks)
    if manager is None:
        return None
    # A `load_path` with only weights leaves the step at 0. It is the run's origin, not a resume.
    given = state.load_path if step and not (has_trained or fits.has_loaded) else None
    is_searched = not step or _is_autoresumed(trainer) or fits.has_loaded
    found = manager.find_resume(searches=not has_trained) if is_searched else None
    if found and found.manifest.step >= step:
        check_before_loading(found, support.NAME, state.model)
        check_runs_no_code(found.entry)
        plan, patches = attachment.plan, attachment.patches
        prepare_optimizers(found, plan, state.model, state.optimizers, patches)
        internals.load_checkpoint(trainer, found.entry, patches)
        reapply(asked, found, plan, ranks)
        fits.has_loaded = True
    elif step:
        found = manager.find_resume(given, searches=False)
    manager.check_room(int(state.timestamp.batch))
    return ComposerState.read(found, ranks) if found else None


def _settings(state: Any, ranks: Ranks, *, is_used: bool) -> dict[str, Any]:
    total = {state.max_duration.unit.value: state.max_duration.value}
    of_model = data_settings.of_model(state.model, is_used=is_used)
    arguments = {"seed": (seed := of_model["seed"]), "precision": state.precision.value}
    # Composer draws 32 bits if the script gives no seed. Only a small one is surely the script's.
    of_model["seed"] = seed if seed is not None and seed < 2**17 else None
    arguments["algorithms"] = [type(each).__name__ for each in state.algorithms]
    return {
        "total_steps": total.get("ba"),
        "total_epochs": total.get("ep"),
        **of_model,
        **data_settings.of_loader(state.train_dataloader),
        "world_size": ranks.world_size,
        **settings.arguments("args", arguments),
    }


def _is_autoresumed(trainer: Any) -> bool:
    """Whether `autoresume`, not the user, chose `load_path`. Ours may then be more recent."""
    saver, state = internals.own_saver(trainer), trainer.state
    if not (state.load_path and saver and saver.latest_filename):
        return False
    latest = Path(saver.latest_filename.format(state))
    return latest.resolve() == Path(state.load_path).resolve()


class Saving(TorchSaving):
    """Saves at Composer's checkpoint events, which follow its evaluations.

    Composer's own resume shuffles an epoch from a different RNG state than the first launch did. So
    this class restores the position in the data and the RNG state itself.
    """

    def __init__(
        self,
        trainer: Any,
        attachment: Attachment,
        manager: CheckpointManager,
        steps: Steps,
        events: Events,
        resumed: ComposerState | None,
        fits: FitCalls,
    ) -> None:
        super().__init__(
            attachment.running, internals.device_of(trainer.state), trainer.state.optimizers
        )
        self._trainer = trainer
        self._state = trainer.state
        self._attachment = attachment
        self._manager = manager
        self._fits = fits
        patches = attachment.patches
        self._position = DataPosition([trainer.state.dataloader], manager.doubt)
        self._position.note_samples(patches)
        self._rest_of_epoch: Iterator[Any] | None = None
        self._evaluating_at: str | None = None
        self._rng_before_evaluation: dict[str, Any] | None = None
        """A run that is preempted during an evaluation needs these two to repeat it."""

        steps.iterate = self._iterate
        patches.wrap(trainer, internals.RUN_EVALUATORS, self._around_evaluators)
        events.before(Event.EVAL_BEFORE_ALL, self._capture_rng)
        events.after(Event.BATCH_CHECKPOINT, self._after_batch)
        events.after(Event.EPOCH_CHECKPOINT, self._save_point)
        if resumed:
            internals.forget_rng_state(trainer)
            patches.set(trainer, "spin_dataloaders", False)
            events.after(Event.FIT_START, lambda: self._resume(resumed))
        self._keeper.note_frozen()
        manager.start(self._engine, self)

    def rank_state(self) -> ComposerState:
        state = self._state
        return ComposerState(
            run=self._attachment.running_state(int(state.timestamp.batch)),
            rng=self._rng_before_evaluation or rng.capture(self._device),
            data=self._position.state_dict(
                int(state.timestamp.batch_in_epoch), self._engine.run.ranks
            ),
            previous=counters(state.previous_timestamp or Timestamp()),
            fits=self._fits.starts,
            owes_evaluation=self._evaluating_at,
        )

    def payload(self, *, weights_only: bool) -> Payload:
        entry = "composer" if self._state.fsdp_sharded_state_dict_enabled else "composer.pt"

        def save(folder: Path, location: str) -> None:
            internals.write_checkpoint(self._state, folder / entry, weights_only=weights_only)

        return self._written_by_trainer(entry, save, is_resumable=not weights_only)

    def _iterate(self, loader: Any) -> Iterator[Any]:
        rest, self._rest_of_epoch = self._rest_of_epoch, None
        if rest is not None:
            return rest
        self._position.mark("iter")
        batches: Iterator[Any] = iter(loader)
        self._position.mark("first")
        return batches

    def _resume(self, resumed: ComposerState) -> None:
        state, engine = self._state, self._engine
        with engine.stopwatch.paused():
            loaders = [each.dataloader.dataloader for each in state.evaluators]
            DataPosition(loaders, self._manager.doubt).start_persistent_workers()
            if state.timestamp.batch_in_epoch.value:
                self._rest_of_epoch = self._restore_position(resumed)
            else:
                self._position.between_epochs(resumed.data, exhausts=False)
        self.restore_rng(resumed)
        state.previous_timestamp = Timestamp(**resumed.previous)
        if resumed.owes_evaluation:
            event = Event(resumed.owes_evaluation)
            getattr(self._trainer, internals.RUN_EVALUATORS)(event)
            if event in _CHECKPOINT_AFTER:
                self._trainer.engine.run_event(_CHECKPOINT_AFTER[event])

    def _restore_position(self, resumed: ComposerState) -> Iterator[Any]:
        state, loader = self._state, self._state.dataloader
        epoch, done = int(state.timestamp.epoch), int(state.timestamp.batch_in_epoch)
        internals.set_epoch(loader, epoch)
        if "train" in state.dataset_resumption:  # The dataset has restored its own position.
            rest = iter(loader)
        else:
            found, ranks = self._manager.resumed, self._engine.run.ranks
            done = find_place(self._position, resumed, done, found, ranks).done
            state.timestamp = state.timestamp.copy(batch_in_epoch=done)
            rest = self._position.within_epoch(
                resumed.data,
                lambda: iter(loader),
                batches=done,
                epoch=epoch,
                tick=self._engine.stopwatch.tick,
            )
        length = state.dataloader_len
        return itertools.islice(rest, None if length is None else max(0, int(length) - done))

    def _around_evaluators(self, run_evaluators: Callable[[Event], None], event: Event) -> None:
        self._evaluating_at, self._rng_before_evaluation = event.value, None
        run_evaluators(event)
        self._evaluating_at = self._rng_before_evaluation = None

    def _capture_rng(self) -> None:
        self._rng_before_evaluation = rng.capture(self._device)

    def _after_batch(self) -> None:
        if not is_after_last_batch(self._state):
            self._save_point()

    def _save_point(self) -> None:
        self._manager.save_point(final=self._state.timestamp >= self._state.max_duration)


def check_runs_no_code(path: Path) -> None:
    """Refuse a file that would run code. Composer unpickles anything, and we chose this file."""
    if path.is_dir():
        return
    if names := sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - _SAFE):
        raise CheckpointError(
            f"loading {path} would call {', '.join(names)}. If your own run saved these objects, "
            "allow them with torch.serialization.add_safe_globals."
        )


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    """Save with Composer alone: to its `save_folder` if it has one, where `autoresume` looks."""
    if internals.own_saver(trainer) is not None:
        trainer.save_checkpoint_to_save_folder()
        return
    path = dist.all_gather_object(unused_name(run_dir, clock, ".pt"))[0]
    trainer.save_checkpoint(str(path).replace("{", "{{").replace("}", "}}"))


def stored_state(state: Any, key: str) -> dict[str, Any] | None:
    """Read our state from `load_path`, which Composer loaded before `attach` was called."""
    if not (state.load_path and state.timestamp.batch.value):
        return None
    path = Path(str(state.load_path).replace("{run_name}", state.run_name).replace("{rank}", "0"))
    # Remote, archived and sharded checkpoints are not read a second time.
    with contextlib.suppress(OSError, RuntimeError, KeyError):
        # Composer has just unpickled this same file. With `mmap`, no weights are read.
        saved = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        return dict(saved["state"]["callbacks"][key]) or None
    return None


def counters(timestamp: Any) -> dict[str, int]:
    return {name: each for name, each in timestamp.state_dict().items() if isinstance(each, int)}
