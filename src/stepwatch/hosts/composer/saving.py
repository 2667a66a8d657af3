"""Puts Composer's checkpoints through our commit, and makes a resume from them exact."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from composer import Event, Timestamp

from stepwatch.checkpoint.checkpointer import Checkpointer
from stepwatch.core.host import Ranks
from stepwatch.hosts.composer import internals, support
from stepwatch.hosts.composer.checkpoints import check_runs_no_code
from stepwatch.hosts.composer.duration import is_after_last_batch
from stepwatch.hosts.composer.events import Events
from stepwatch.hosts.composer.fits import Fits, counters
from stepwatch.hosts.composer.training import Steps
from stepwatch.hosts.pytorch import rng, weights, wrappers
from stepwatch.hosts.pytorch.data_position import DataPosition
from stepwatch.hosts.pytorch.rank_state import read_rank_state
from stepwatch.hosts.trainer.patches import Patches
from stepwatch.hosts.trainer.payload import TrainerPayload, check_before_loading
from stepwatch.hosts.trainer.session import Session

_CHECKPOINT_AFTER = {
    Event.BATCH_END: Event.BATCH_CHECKPOINT,
    Event.EPOCH_END: Event.EPOCH_CHECKPOINT,
}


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
