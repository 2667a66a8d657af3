"""Starts and ends a run around Composer's `fit`, `eval` and `predict`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from composer import Callback, Trainer
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver
from composer.core import Event, Precision
from composer.loggers import ProgressBarLogger

from stepwatch.api.checkpoints import Checkpoints, NativeCheckpoints
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Host
from stepwatch.api.metrics import evaluation_key, training_key
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.ranks import TorchRanks
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.adapter import Adapter, adapter_for, calling_trainer, check_once
from stepwatch.hosts.common.attachment import Attachment, State
from stepwatch.hosts.common.relay import Relay
from stepwatch.hosts.common.samples import note_indices, tokenizer_of
from stepwatch.hosts.composer import checkpoint, internals, support
from stepwatch.hosts.composer.checkpoint import FitCalls, Saving, load_newest
from stepwatch.hosts.composer.steps import Evaluations, Events, Steps, is_after_last_batch
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

_AUTOCAST = {Precision.AMP_FP16: torch.float16, Precision.AMP_BF16: torch.bfloat16}
# stepwatch has keys of its own for these.
_COMPOSERS_OWN = ("time/", "trainer/", "metrics/", "loss/train/total")


class ComposerRun:
    """One `fit`, `eval` or `predict`, from its start to its close."""

    def __init__(self, trainer: Any, attachment: Attachment, fits: FitCalls) -> None:
        self._fits = fits
        self._trainer = trainer
        self._state = trainer.state
        self._attachment = attachment
        self._patches = attachment.patches

    @property
    def trainer_step(self) -> int:
        return int(self._state.timestamp.batch)

    def __enter__(self) -> None:
        self._events = Events(self._trainer, self._patches)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._attachment.close(self.trainer_step, error)

    def train(self, train: Callable[[], None], restored: State | None, state_key: str) -> None:
        """Run the training loop. `restored` is the state that Composer loaded from `state_key`."""
        trainer, attachment, events = self._trainer, self._attachment, self._events
        if self._fits.was_preempted:
            warn("this run was preempted, so fit() does nothing until you attach stepwatch again")
            return
        attachment.check(support.NAME, support.lacks(self._state))
        entered = self._state.timestamp.copy()
        ranks = TorchRanks(self._state.model, internals.device_of(self._state))
        if attachment.plan.is_rehearsal:
            internals.drop_loggers_and_saver(trainer)
        own, manager = load_newest(trainer, attachment, ranks, self._fits), attachment.manager
        if self._fits.begin(self._state, entered, own.fits if own else []):
            return
        if own:
            restored = own.run
        elif restored is None and not attachment.has_trained:
            restored = checkpoint.stored_state(self._state, state_key)

        clock = Clock(epoch=int(self._state.timestamp.epoch))
        save = functools.partial(checkpoint.save_natively, trainer, attachment.plan.folder, clock)
        backend, host = self._host(manager or NativeCheckpoints(save))
        engine = attachment.start_training(host, clock, self.trainer_step, restored)
        relay = self._watch_logs_and_evaluation(engine)
        steps = Steps(trainer, engine, backend, events, self._patches)
        loader = self._state.dataloader
        backend.samples.loader = lambda: loader
        backend.samples.tokenizer = lambda: tokenizer_of(host.model)
        note_indices(attachment.plan, loader, self._patches)
        events.after(Event.FIT_START, lambda: engine.start_stage("train"))
        events.after(Event.BATCH_END, relay.flush)
        events.before(Event.BATCH_CHECKPOINT, self._stop_with_a_save)
        events.before(Event.EPOCH_CHECKPOINT, self._stop_with_a_save)
        if manager:
            Saving(trainer, attachment, manager, steps, events, own, self._fits)
        for event in (Event.FIT_START, Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT):
            events.after(event, self._stop)
        self._patches.wrap(trainer, "save_checkpoint", attachment.around_save)
        for each in self._state.callbacks:
            if isinstance(each, CheckpointSaver):
                self._patches.wrap(each, internals.SAVE, attachment.around_save)
        train()
        self._fits.was_preempted = engine.is_preempted

    def evaluate(self, stage: Stage, evaluate: Callable[[], Any]) -> Any:
        engine = self._attachment.engine
        if engine is None:
            engine = self._attachment.start_evaluation(self._host(None)[1], self.trainer_step)
            self._watch_logs_and_evaluation(engine)
        with engine.stage(stage):
            return evaluate()

    def _watch_logs_and_evaluation(self, engine: Engine) -> Relay:
        destinations = self._trainer.logger.destinations
        self._loggers = [each for each in destinations if not isinstance(each, ProgressBarLogger)]
        self._relay = self._attachment.feed_loggers(self._send if self._loggers else None)
        self._patches.wrap(self._trainer.logger, "log_metrics", self._around_log_metrics)
        Evaluations(self._trainer, engine, self._relay, self._events, self._patches)
        return self._relay

    def _around_log_metrics(
        self, log: Callable[..., None], metrics: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        log(metrics, *args, **kwargs)
        own = {k: v for k, v in metrics.items() if not str(k).startswith(_COMPOSERS_OWN)}
        if own and (engine := self._attachment.engine):
            stage = engine.run.stage
            self._relay.record_trainers_metrics(
                {
                    training_key(str(k)) if stage == "train" else evaluation_key(str(k), stage): v
                    for k, v in own.items()
                }
            )

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        for logger in self._loggers:
            try:
                logger.log_metrics(dict(metrics), step)
            except Exception as error:
                self._relay.report(error)

    def _stop_with_a_save(self) -> None:
        """Stop before Composer's saver runs, so that it saves. After a preemption, only we save."""
        if self._attachment.engine and not self._attachment.engine.is_preempted:
            self._stop()

    def _stop(self) -> None:
        """Stop this `fit` only. After an epoch's last batch, wait until the epoch has ended too."""
        engine, state = self._attachment.engine, self._state
        is_due = engine is not None and engine.should_stop and not is_after_last_batch(state)
        if engine and is_due and state.timestamp < state.max_duration:
            self._patches.set(state, "max_duration", state.max_duration)
            state.stop_training()
            if engine.is_preempted:
                self._patches.set(state, "evaluators", [])

    def _host(self, saves: Checkpoints | None) -> tuple[TorchBackend, Host]:
        """Build the backend and the `Host`. `saves` is `None` for a standalone evaluation."""
        state, lacks = self._state, support.lacks(self._state)
        backend = TorchBackend(
            state.model,
            state.optimizers if saves and not lacks else [],
            scaler=state.scaler if state.precision == Precision.AMP_FP16 else None,
            autocast=_AUTOCAST.get(state.precision),
            cover="model",
            device=internals.device_of(state),
            accumulates=True,
        )
        data = internals.train_data(self._trainer) if saves else None
        host = backend.host(
            support.NAME,
            advice=support.ADVICE,
            trainer=self._trainer,
            lacks=lacks,
            checkpoints=saves,
            packages=("mosaicml",),
            draws_progress=any(isinstance(each, ProgressBarLogger) for each in state.callbacks),
            extras={f"average{n}": a for n, a in enumerate(state.algorithms) if isinstance(a, EMA)},
            evaluates_between_starts=True,
            count_samples=data and data.get_num_samples_in_batch,
            count_tokens=data and internals.users_token_count(data),
        )
        return backend, host


class ComposerCallback(Adapter, Callback):  # type: ignore[misc, unused-ignore]
    """Adds stepwatch to a `composer.Trainer` through its own `callbacks=` list.

    It is an alternative to `attach`, and also restores stepwatch's state from Composer's remote,
    archived and sharded checkpoints. List it last, so that the other callbacks have seen a step
    before stepwatch saves it.

    Args:
        callbacks: Callbacks to run in addition to `defaults()`. A callback of the same class as a
            default one replaces it.
        config: More callbacks and sinks, as the path of a YAML file or a mapping with the same
            content.
        defaults: If false, the default callbacks are not added. The two default guards stay if you
            pass a `Rollback`, which depends on them.
        sinks: Where to send metrics, incidents and files, instead of the console and the trainer's
            own loggers. The run folder is always written.
        run_dir: The run folder. By default `runs/<run_name>`.
        run_name: The run's name. By default the name of the script.
        resume: Whether to continue from the newest valid stepwatch checkpoint. If false, an earlier
            run in the folder is moved aside.
        objective: `supervised`, `reinforcement` or `adversarial`. Only under `supervised` does a
            rising loss mean a worse model. With `auto`, stepwatch recognizes it from the run.
    """

    _restored: dict[str, Any] | None
    _running: ComposerRun | None

    def init(self, state: Any, logger: Any) -> None:
        check_once(state.callbacks)
        self._wrap(calling_trainer(Trainer))

    def after_load(self, state: Any, logger: Any) -> None:
        """Check the set-up, now that the model is sharded and algorithms have set the optimizer."""
        self._attachment.check(support.NAME, support.lacks(state))

    def state_dict(self) -> dict[str, Any]:
        return self._attachment.state(self._running.trainer_step if self._running else 0) or {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state or None

    def _bind(self, attachment: Attachment) -> None:
        super()._bind(attachment)
        self._restored = self._running = None
        self._fits = FitCalls()

    def _wrap(self, trainer: Any) -> Patches:
        """Wrap the entry points. Keep no reference to them: Composer never frees its callbacks."""
        patches = Patches()
        patches.wrap(trainer, "fit", functools.partial(self._fits.around_fit, trainer.state))
        for name, work in (
            (internals.TRAIN_LOOP, self._train),
            ("eval", lambda running, call: running.evaluate("validation", call)),
            ("predict", lambda running, call: running.evaluate("predict", call)),
        ):
            patches.wrap(trainer, name, functools.partial(self._around, trainer, work))
        return patches

    def _train(self, running: ComposerRun, train: Callable[[], None]) -> None:
        restored, self._restored = self._restored, None
        running.train(train, restored, type(self).__qualname__)

    def _around(
        self,
        trainer: Any,
        work: Callable[[ComposerRun, Callable[[], Any]], Any],
        original: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        call = functools.partial(original, *args, **kwargs)
        if self._running is not None:  # A callback evaluates in the middle of training.
            return work(self._running, call)
        self._running = ComposerRun(trainer, self._attachment, self._fits)
        try:
            with self._running:
                return work(self._running, call)
        finally:
            self._running = None


def attach_to(trainer: Any, attachment: Attachment) -> Callable[[], None]:
    adapter, callbacks = adapter_for(attachment, ComposerCallback), trainer.state.callbacks
    check_once([*callbacks, adapter])
    adapter.after_load(trainer.state, trainer.logger)
    patches = adapter._wrap(trainer)
    callbacks.append(adapter)

    def detach() -> None:
        patches.undo()
        callbacks.remove(adapter)

    return detach
