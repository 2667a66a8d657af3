"""Lightning's hooks, for either of its packages."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from stepwatch.api.checkpoints import Checkpoints, NativeCheckpoints
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Host
from stepwatch.api.metrics import evaluation_key
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.adapter import Adapter, adapter_for, check_once
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.samples import note_indices
from stepwatch.hosts.lightning import internals, support
from stepwatch.hosts.lightning.checkpoint import LightningState, Saving, save_natively
from stepwatch.hosts.lightning.children import adopt_children
from stepwatch.hosts.lightning.loggers import Loggers
from stepwatch.hosts.lightning.metrics import TrainingMetrics
from stepwatch.hosts.lightning.resuming import Resuming
from stepwatch.hosts.lightning.steps import Steps

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Hooks(Adapter):
    """The hooks that `LightningCallback` and `PyTorchLightningCallback` share."""

    state_key = "stepwatch"

    def _bind(self, attachment: Attachment) -> None:
        super()._bind(attachment)
        self._restored: dict[str, Any] | None = None
        self._trainer: Any = None
        self._steps: Steps | None = None
        self._resuming: Resuming | None = None
        self._loggers: Loggers | None = None
        self._metrics: TrainingMetrics | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._attachment.state(self._trainer.global_step if self._trainer else 0) or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    # A run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_once(trainer.callbacks)
        self._attachment.check(support.NAME, support.lacks(trainer, pl_module))
        self._trainer = trainer
        adopt_children(trainer)
        self._attachment.patches.wrap(trainer, internals.RUN_STAGE, self._around_run)
        _keep_rehearsal_apart(trainer, self._attachment)
        if stage == "fit":
            self._resuming = Resuming(trainer, self._attachment)
            # Now, since `configure_optimizers` may start the loaders.
            loop, patches = trainer.fit_loop, self._attachment.patches
            patches.wrap(loop, internals.BEFORE_FIRST_ITER, self._around_new_loaders)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._attachment.engine and self._resuming:
            self._resuming.loaders_are_ready()
            self._attachment.engine.start_stage("train")
            self._forward_stop()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._steps and self._loggers:
            self._loggers.batch_starts()
            self._steps.start_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._attachment.engine:
            self._attachment.engine.stopwatch.enter("backward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._steps:
            self._steps.end_backward()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        if self._metrics:
            self._metrics.collect()
        if self._steps and self._loggers and self._steps.end_batch():
            self._forward_stop_without_saver()
            self._loggers.step_ended()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._steps and self._loggers:
            self._steps.end_epoch()
            self._forward_stop_without_saver()
            self._loggers.relay.catch_up()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._mark("zero_grad")

    # Evaluation

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark("sanity check start", "validation")

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._mark("sanity check end", "validation")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._start_stage("validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_stage("predict")

    def _start_batch(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if engine := self._evaluating():
            engine.start_batch(batch)

    def _end_batch(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if engine := self._evaluating():
            engine.end_batch()

    def _end_stage(self, trainer: Any, pl_module: Any) -> None:
        engine = self._evaluating()
        if engine is None:
            return
        if engine.run.stage != "predict":
            metrics = internals.evaluation_metrics(trainer)
            scores = {
                evaluation_key(key, engine.run.stage): value for key, value in metrics.items()
            }
            if self._loggers:
                self._loggers.relay.logged_by_trainer.update(scores)
            engine.run.log(scores)
        engine.end_stage()
        self._forward_stop_without_saver()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_test_end = on_predict_end = _end_stage

    # Helpers

    def _mark(self, name: str, topic: str | None = None) -> None:
        if self._attachment.engine:
            self._attachment.engine.mark(name, topic)

    def _evaluating(self) -> Engine | None:
        engine = self._attachment.engine
        return engine if engine is not None and engine.is_evaluating else None

    def _start_stage(self, stage: Stage) -> None:
        engine = self._attachment.engine
        if engine is None:
            engine = self._attachment.start_evaluation(
                self._host(None)[1], self._trainer.global_step
            )
            self._loggers = Loggers(self._trainer, self._attachment)
        engine.start_stage(stage)
        if stage == "validation":
            engine.expect_evaluation_batches(sum(self._trainer.num_val_batches))

    def _start_training(self) -> None:
        """Start before the sanity check forks any loader workers, which signals must not kill."""
        trainer, attachment, manager = self._trainer, self._attachment, self._attachment.manager
        clock = Clock(
            epoch=trainer.current_epoch,
            total_steps=trainer.max_steps if trainer.max_steps > 0 else None,
            total_epochs=trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None,
        )
        backend, host = self._host(clock)
        own = None
        if manager:
            manager.check_room(trainer.global_step)
            own = LightningState.read(manager.resumed, host.ranks) if manager.resumed else None
        restored, self._restored = own.run if own else self._restored, None
        engine = attachment.start_training(host, clock, trainer.global_step, restored)
        self._steps = Steps(trainer, engine, backend, attachment.patches)
        self._loggers = Loggers(trainer, attachment)
        self._metrics = TrainingMetrics(trainer, attachment, self._loggers.relay)
        attachment.patches.wrap(trainer, "save_checkpoint", attachment.around_save)
        if manager:
            Saving(trainer, attachment, manager, own, self._forward_stop)

    def _around_new_loaders(self, original: Callable[[], None]) -> None:
        loader = internals.only_train_loader(self._trainer)
        note_indices(self._attachment.plan, loader, self._attachment.patches)
        original()

    def _around_run(self, run: Callable[[], Any]) -> Any:
        try:
            if self._trainer.state.fn == "fit":
                self._start_training()
            result = run()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)
        return result

    def _forward_stop_without_saver(self) -> None:
        if self._attachment.manager is None:
            self._forward_stop()

    def _forward_stop(self) -> None:
        trainer, engine = self._trainer, self._attachment.engine
        if self._steps and engine and engine.should_stop:
            trainer.should_stop = True
            # Lightning would delay the stop until these minimums are reached.
            self._attachment.patches.set(trainer.fit_loop, "min_epochs", None)
            self._attachment.patches.set(trainer.fit_loop.epoch_loop, "min_steps", None)

    def _close(self, error: BaseException | None) -> None:
        try:
            self._attachment.close(self._trainer.global_step if self._trainer else 0, error)
        finally:
            self._bind(self._attachment)

    def _host(self, clock: Clock | None) -> tuple[TorchBackend, Host]:
        """Build the backend and the `Host`. `clock` is `None` for a standalone evaluation."""
        trainer, plugin = self._trainer, self._trainer.precision_plugin
        lacks = support.lacks(trainer, trainer.lightning_module)
        checkpoints: Checkpoints | None = None
        if clock is not None:
            save = functools.partial(save_natively, trainer, self._attachment.plan.folder, clock)
            checkpoints = self._attachment.manager or NativeCheckpoints(save)
        sees_updates = clock is not None and "updates" not in lacks
        backend = TorchBackend(
            trainer.strategy.model,
            trainer.optimizers if sees_updates else [],
            scaler=getattr(plugin, "scaler", None),
            autocast=_AUTOCAST.get(plugin.precision) or trainer.lightning_module.dtype,
            cover="groups" if sees_updates else "model",
            device=trainer.strategy.root_device,
            local_rank=trainer.local_rank,
            accumulates=trainer.accumulate_grad_batches > 1,
        )
        host = backend.host(
            support.NAME,
            advice=support.ADVICE,
            trainer=trainer,
            lacks=lacks,
            checkpoints=checkpoints,
            packages=("lightning", "pytorch-lightning"),
            draws_progress=trainer.progress_bar_callback is not None,
            extras=internals.averaged_models(trainer),
        )
        return backend, host


def _keep_rehearsal_apart(trainer: Any, attachment: Attachment) -> None:
    if attachment.plan.is_rehearsal:
        internals.keep_to_folder(trainer, attachment.plan.folder / "trainer")


def _detach(trainer: Any) -> None:
    trainer.callbacks[:] = [each for each in trainer.callbacks if not isinstance(each, Adapter)]


def attach_to(cls: type[Hooks], trainer: Any, attachment: Attachment) -> Callable[[], None]:
    adapter = adapter_for(attachment, cls)
    check_once([*trainer.callbacks, adapter])
    attachment.check(support.NAME, support.lacks(trainer, trainer.lightning_module))
    _keep_rehearsal_apart(trainer, attachment)
    # Just before the checkpoint callbacks, so that all others have seen a step before it is saved.
    savers = trainer.checkpoint_callbacks
    place = trainer.callbacks.index(savers[0]) if savers else len(trainer.callbacks)
    trainer.callbacks.insert(place, adapter)
    return functools.partial(_detach, trainer)
