"""One `fit`, `eval` or `predict` of a Composer trainer, from its start to its close."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from composer import Trainer
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver
from composer.core import Event, Precision
from composer.loggers import ProgressBarLogger

from stepwatch.checkpoint.checkpointer import Checkpointer, is_wanted
from stepwatch.core.clock import Clock
from stepwatch.core.engine import Engine
from stepwatch.core.host import Checkpoints, Host, NativeCheckpoints
from stepwatch.core.notices import warn
from stepwatch.core.run import Stage
from stepwatch.hosts.composer import checkpoints, internals, support
from stepwatch.hosts.composer.duration import is_after_last_batch
from stepwatch.hosts.composer.evaluation import Evaluations
from stepwatch.hosts.composer.events import Events
from stepwatch.hosts.composer.fits import Fits
from stepwatch.hosts.composer.saving import Saving, load_newest
from stepwatch.hosts.composer.training import Steps
from stepwatch.hosts.pytorch.host import TorchParts
from stepwatch.hosts.pytorch.ranks import TorchRanks
from stepwatch.hosts.trainer.adapter import calling_method
from stepwatch.hosts.trainer.patches import Patches
from stepwatch.hosts.trainer.relay import Relay
from stepwatch.hosts.trainer.session import Session, State

_AUTOCAST = {Precision.AMP_FP16: torch.float16, Precision.AMP_BF16: torch.bfloat16}


class Running:
    def __init__(self, trainer: Any, session: Session, fits: Fits) -> None:
        self._fits = fits
        self._trainer = trainer
        self._state = trainer.state
        self._session = session
        self._patches = Patches()
        self._checkpointer: Checkpointer | None = None
        self._relay: Relay | None = None

    @property
    def trainer_step(self) -> int:
        return int(self._state.timestamp.batch)

    def __enter__(self) -> None:
        self._events = Events(self._trainer, self._patches)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._session.close(self.trainer_step, error)
        finally:
            if self._checkpointer:
                self._checkpointer.close(error)
            self._patches.undo()
        if self._relay:
            self._relay.flush()

    def train(self, train: Callable[[], None], restored: State | None, state_key: str) -> None:
        """`restored` is what Composer has given our callback, which it files under `state_key`."""
        trainer, session, events, clock = self._trainer, self._session, self._events, Clock()
        if self._fits.was_preempted:
            warn("this run has been preempted, so it trains no further until the next attach")
            return
        session.check(support.NAME, support.lacks(self._state))
        own, entered = None, self._state.timestamp.copy()
        if is_wanted(session.plan):
            ranks = TorchRanks(self._state.model, internals.device_of(self._state))
            self._checkpointer = Checkpointer(session.plan, ranks)
            own = load_newest(
                trainer, self._checkpointer, ranks, self._fits, has_trained=session.has_trained
            )
        has_duration = calling_method(Trainer, "fit")["duration"] is not None
        if self._fits.begin(self._state, entered, own["fits"] if own else [], has_duration):
            return
        if own:
            restored = own["run"]
        elif restored is None and not session.has_trained:
            restored = checkpoints.stored_state(self._state, state_key)

        clock.epoch = int(self._state.timestamp.epoch)
        save = functools.partial(checkpoints.save_natively, trainer, session.plan.folder, clock)
        parts, host = self._host(self._checkpointer or NativeCheckpoints(save))
        engine = session.start_training(host, clock, self.trainer_step, restored)
        relay = self._listen(engine)
        steps = Steps(trainer, engine, parts, events, self._patches)
        events.after(Event.FIT_START, lambda: engine.start_stage("train"))
        events.after(Event.BATCH_END, relay.flush)
        events.before(Event.BATCH_CHECKPOINT, self._stop_with_a_save)
        events.before(Event.EPOCH_CHECKPOINT, self._stop_with_a_save)
        if self._checkpointer:
            Saving(
                trainer, session, self._checkpointer, steps, events, self._patches, own, self._fits
            )
        for event in (Event.FIT_START, Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT):
            events.after(event, self._stop)
        self._patches.wrap(trainer, "save_checkpoint", self._around_save)
        for each in self._state.callbacks:
            if isinstance(each, CheckpointSaver):
                self._patches.wrap(each, internals.SAVE, self._around_save)
        train()
        self._fits.was_preempted = engine.is_preempted

    def evaluate(self, stage: Stage, evaluate: Callable[[], Any]) -> Any:
        engine = self._session.engine
        if engine is None:
            engine = self._session.start_evaluation(self._host(None)[1], self.trainer_step)
            self._listen(engine)
        with engine.stage(stage):
            return evaluate()

    def _listen(self, engine: Engine) -> Relay:
        destinations = self._trainer.logger.destinations
        self._loggers = [each for each in destinations if not isinstance(each, ProgressBarLogger)]
        feeds = self._session.feeds_loggers and self._loggers
        self._relay = Relay(engine, self._send if feeds else None)
        Evaluations(self._trainer, engine, self._relay, self._events, self._patches)
        return self._relay

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        assert self._relay is not None
        for logger in self._loggers:
            try:
                logger.log_metrics(dict(metrics), step)
            except Exception as error:
                self._relay.report(error)

    def _around_save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._session.engine is not None
        with self._session.engine.saving():
            return save(*args, **kwargs)

    def _stop_with_a_save(self) -> None:
        """Composer's saver takes a stop for the end of training. A preemption saves only once."""
        if self._session.engine and not self._session.engine.is_preempted:
            self._stop()

    def _stop(self) -> None:
        """For this `fit` only. After an epoch's last batch, once the epoch has ended too."""
        engine, state = self._session.engine, self._state
        is_due = engine is not None and engine.should_stop and not is_after_last_batch(state)
        if engine and is_due and state.timestamp < state.max_duration:
            self._patches.set(state, "max_duration", state.max_duration)
            state.stop_training()
            if engine.is_preempted:
                self._patches.set(state, "evaluators", [])

    def _host(self, saves: Checkpoints | None) -> tuple[TorchParts, Host]:
        """A run that only evaluates has no `saves`."""
        state, lacks = self._state, support.lacks(self._state)
        parts = TorchParts(
            state.model,
            state.optimizers if saves and not lacks else [],
            scaler=state.scaler if state.precision == Precision.AMP_FP16 else None,
            autocast=_AUTOCAST.get(state.precision),
            cover="model",
            device=internals.device_of(state),
            accumulates=True,
        )
        host = parts.host(
            support.NAME,
            trainer=self._trainer,
            lacks=lacks,
            checkpoints=saves,
            packages=("mosaicml",),
            draws_progress=any(isinstance(each, ProgressBarLogger) for each in state.callbacks),
            extras={f"average{n}": a for n, a in enumerate(state.algorithms) if isinstance(a, EMA)},
        )
        host.evaluates_between_starts = True
        if saves:
            data = internals.train_data(self._trainer)
            host.count_samples = data.get_num_samples_in_batch
            host.count_tokens = internals.users_token_count(data)
        return parts, host
