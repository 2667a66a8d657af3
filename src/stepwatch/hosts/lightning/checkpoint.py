"""Puts Lightning's checkpoints through our commit, and makes a resume from them exact."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stepwatch.api.clock import Clock
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state import rng
from stepwatch.backends.torch.state.data_position import DataPosition
from stepwatch.checkpoint.manager import Checkpointer
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.attachment import Session, unused_name
from stepwatch.hosts.common.checkpoint import TrainerPayload
from stepwatch.hosts.lightning import epoch_metrics, internals, support
from stepwatch.utils.messages import INEXACT
from stepwatch.utils.patches import Patches

_ENTRY = "lightning.ckpt"


class Saving:
    """Saves just before the next batch is fetched: after validation, and after an epoch's end.

    Lightning keeps no generator and no data position, and its own restart logic repeats or drops
    a batch depending on where the save was made. So on a resume its loops are put right by hand.
    """

    def __init__(
        self,
        trainer: Any,
        session: Session,
        checkpointer: Checkpointer,
        patches: Patches,
        resumed: dict[str, Any] | None,
        pass_on_stop: Callable[[], None],
    ) -> None:
        assert session.engine is not None
        self._trainer = trainer
        self._session = session
        self._engine: Engine = session.engine
        self._checkpointer = checkpointer
        self._resumed = resumed
        self._pass_on_stop = pass_on_stop
        self._device = trainer.strategy.root_device
        self._position = DataPosition([], self._engine.run.warn)
        self._is_first_fetch = self._is_between_epochs = self._has_ended = False
        self._rng_before_validation: dict[str, Any] | None = None

        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches.wrap(fit_loop, internals.BEFORE_FIRST_ITER, self._around_new_loaders)
        patches.wrap(fit_loop, "on_advance_start", self._around_epoch_start)
        patches.wrap(fit_loop, "on_advance_end", self._around_epoch_end)
        patches.wrap(epoch_loop, "on_run_start", self._around_iteration_start)
        patches.wrap(epoch_loop, internals.BEFORE_FETCH, self._before_fetch)
        patches.wrap(epoch_loop, "on_advance_end", self._around_batch_end)
        patches.wrap(epoch_loop.val_loop, "run", self._around_validation)
        checkpointer.start(self._engine, self)
        self._partial_metrics: dict[str, Any] = {}
        if resumed:
            metrics = resumed["epoch_metrics"]
            self._partial_metrics = metrics["partial"]
            trainer.callback_metrics.update(metrics["known"])
            if not metrics["is_whole"]:
                self._engine.run.warn(f"{INEXACT}: logged Metric objects miss this epoch's start")
            if resumed["stopped_early"]:
                self._engine.run.warn("this run was ended by early stopping, so it takes no step")
                patches.wrap(fit_loop, "run", lambda _: None)

    def capture(self, *, weights_only: bool) -> TrainerPayload:
        trainer = self._trainer
        own = {
            "run": self._session.state(trainer.global_step),
            "rng": self._rng_before_validation or rng.capture(self._device),
            "data": self._position.state_dict(),
            "epoch_metrics": epoch_metrics.capture(trainer),
            "stopped_early": any(
                each.wait_count >= each.patience and trainer.should_stop
                for each in trainer.early_stopping_callbacks
            ),
            "is_between_epochs": self._is_between_epochs,
            "owes_validation": self._rng_before_validation is not None,
        }

        def save(folder: Path, location: str) -> None:
            internals.save_without_barrier(trainer, folder / _ENTRY, weights_only=weights_only)

        module, rank = trainer.lightning_module, self._engine.run.rank
        return TrainerPayload(
            module, save, host=support.NAME, entry=_ENTRY, rank=rank, rank_state=own
        )

    def weights_mark(self) -> object:
        return weights.mark(self._trainer.lightning_module)

    def pinned_steps(self) -> Sequence[int]:
        return ()

    def _around_new_loaders(self, original: Callable[[], None]) -> None:
        if not self._resumed:  # Lightning would give every rank the loader state of rank 0.
            original()
        self._position = DataPosition(internals.train_loaders(self._trainer), self._engine.run.warn)
        self._mark_iter()

    def _mark_iter(self) -> None:
        self._position.mark("iter")
        self._is_first_fetch = True

    def _before_fetch(self, original: Callable[[], None]) -> None:
        if self._is_first_fetch:
            self._is_first_fetch = False
            self._position.mark("first")
        original()

    def _around_epoch_start(self, original: Callable[[], None]) -> None:
        resumed, self._is_between_epochs = self._resumed, False
        if resumed:
            loaders = internals.validation_loaders(self._trainer)
            DataPosition(loaders, self._engine.run.warn).start_persistent_workers()
        if resumed and resumed["is_between_epochs"]:
            self._position.between_epochs(resumed["data"], exhausts=False)
            self._restore_rng(resumed)
        original()

    def _around_iteration_start(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resumed, self._resumed = self._resumed, None
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if resumed:
            internals.forget_restart(trainer, starts_epoch=resumed["is_between_epochs"])
        if not resumed or resumed["is_between_epochs"]:
            if trainer.current_epoch:
                self._mark_iter()
            original(fetcher)
            return

        def start() -> Any:
            internals.restart_iteration(trainer, fetcher)
            return fetcher

        self._is_first_fetch = False
        batches = epoch_loop.batch_progress.current.ready
        with self._engine.stopwatch.paused():
            original(fetcher)
            self._position.within_epoch(
                resumed["data"], start, batches=batches, epoch=trainer.current_epoch
            )
            internals.set_fetched(fetcher, batches)
        self._engine.waited_for_data(None)
        self._restore_rng(resumed)
        if resumed["owes_validation"]:
            epoch_loop.on_advance_end(fetcher)

    def _restore_rng(self, resumed: dict[str, Any]) -> None:
        if resumed["rng"]:
            rng.restore(resumed["rng"], self._device)

    def _around_validation(self, validate: Callable[[], Any]) -> Any:
        """A run that is preempted in here validates again, from these generators."""
        self._rng_before_validation = rng.capture(self._device)
        result = validate()
        self._rng_before_validation = None
        return result

    def _around_batch_end(self, original: Callable[[Any], None], fetcher: Any) -> None:
        epoch_metrics.merge(self._trainer, self._partial_metrics)
        original(fetcher)
        if not (self._engine.in_step or self._trainer.is_last_batch):
            self._save_point(self._trainer.fit_loop.done)

    def _around_epoch_end(self, original: Callable[[], None]) -> None:
        original()
        self._partial_metrics = {}
        if not (self._has_ended or self._engine.in_step):
            self._is_between_epochs = True
            self._save_point(self._trainer.fit_loop.done)

    def _save_point(self, is_done: bool) -> None:
        # A stop is passed on only here: earlier, Lightning would add a validation of its own.
        self._has_ended = is_done or self._engine.should_stop
        self._checkpointer.save_point(final=is_done)
        self._pass_on_stop()


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    unused = unused_name(run_dir, clock, ".ckpt")
    trainer.save_checkpoint(trainer.strategy.broadcast(unused))
