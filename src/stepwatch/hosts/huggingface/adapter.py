"""Starts and ends a run around the `Trainer`'s `train`, `evaluate` and `predict`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from stepwatch.api.checkpoints import NativeCheckpoints
from stepwatch.api.clock import Clock, Stage
from stepwatch.api.host import Host
from stepwatch.backends.torch import precision
from stepwatch.backends.torch.backend import TorchBackend
from stepwatch.backends.torch.parameters import Parameters
from stepwatch.backends.torch.zero.backend import ZeroBackend
from stepwatch.checkpoint.manager import is_wanted
from stepwatch.engine.engine import Engine
from stepwatch.hosts.common.attachment import Attachment
from stepwatch.hosts.common.prepared import source_of
from stepwatch.hosts.common.samples import note_indices, tokenizer_of
from stepwatch.hosts.huggingface import checkpoint, counts, internals, links, support
from stepwatch.hosts.huggingface.checkpoint import Progress, Saving, save_quantized
from stepwatch.hosts.huggingface.loggers import Loggers, is_integration, prints
from stepwatch.hosts.huggingface.resuming import Resuming
from stepwatch.hosts.huggingface.steps import Steps
from stepwatch.utils.errors import ConfigError
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def attach_to(trainer: Any, attachment: Attachment) -> Callable[[], None]:
    if any(isinstance(each, StepwatchCallback) for each in trainer.callback_handler.callbacks):
        raise ConfigError("stepwatch is already attached to this trainer; detach() that first")
    support.check_version(trainer, saves=is_wanted(attachment.plan))
    attachment.check(support.NAME, support.lacks(trainer))
    if attachment.plan.is_rehearsal:
        trainer.args.output_dir = str(attachment.plan.folder / "trainer")
        trainer.args.push_to_hub = False
        for callback in list(filter(is_integration, trainer.callback_handler.callbacks)):
            trainer.remove_callback(callback)
    return StepwatchCallback(trainer, attachment).detach


class StepwatchCallback(TrainerCallback):
    """Follows the trainer's hooks. No hook reports an exception, so it wraps `train` too."""

    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._attached, self._running = Patches(), attachment.patches
        self._steps: Steps | None = None
        self._wants_save = False
        self._has_begun = False
        self._saving: Saving | None = None
        self._resuming: Resuming | None = None
        self._attached.wrap(trainer, "train", self._around_train)
        self._attached.wrap(trainer, "evaluate", self._around_evaluate)
        self._attached.wrap(trainer, "predict", self._around_predict)
        self._attached.wrap(trainer, internals.SAVE_MODEL, partial(save_quantized, trainer))
        trainer.add_callback(self)

    def detach(self) -> None:
        self._attached.undo()
        self._trainer.remove_callback(self)

    def _ask_trainer_to_save(self) -> None:
        """The trainer saves once it has logged and evaluated this step."""
        self._wants_save = True

    # The trainer's hooks

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_begun:  # `auto_find_batch_size` starts again after running out of memory.
            self._begin_again()
        self._has_begun = True
        progress = self._resuming.progress if self._resuming else Progress()
        loader = kwargs.get("train_dataloader")
        length = len(loader) if loader is not None and has_length(loader) else None
        place = _position_in_epoch(state.global_step, length, args, progress)
        clock = Clock(total_steps=state.max_steps, batches_per_epoch=length, **place)
        stored = state.stateful_callbacks.pop(checkpoint.KEY, None)
        own = progress.resumed
        restored = own.run if own else stored and checkpoint.decode(stored)
        backend, host = self._host(is_training=True)
        if manager := self._attachment.manager:
            manager.check_room(state.global_step)
        engine = self._attachment.start_training(host, clock, state.global_step, restored)
        if length:  # A saved position may be from another batch size.
            engine.seek(**_position_in_epoch(clock.step, length, args, progress))
        elif progress.place:
            engine.seek(epoch=clock.epoch, batch_in_epoch=progress.place.done)

        self._steps = Steps(self._trainer, engine, backend, self._running)
        self._follow(loader, backend)
        self._watch_logs_and_evaluation()
        self._running.wrap(self._trainer.callback_handler, "on_step_end", self._around_step_end)
        if manager:
            self._saving = Saving(self._trainer, self._attachment, backend, progress)
        else:
            self._running.wrap(self._trainer, internals.SAVE, self._around_save)
            self._running.wrap(self._trainer, internals.IS_NEW_BEST, self._around_is_new_best)
        engine.start_stage("train")
        is_over = engine.should_stop
        if self._saving and own:
            if own.in_evaluation:
                self._saving.repeat_interrupted_evaluation()
            if has_stopped := self._saving.has_reached_goal():
                engine.run.warn("early stopping has ended this run, so no step is taken")
            is_over |= has_stopped or state.global_step >= state.max_steps
        if is_over:  # The trainer would take one more step before it noticed.
            self._running.wrap(self._trainer, "get_batch_samples", self._end_at_once)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saving:
            self._saving.epoch_begins()
        self._engine.start_epoch()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.before_optimizer()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.after_optimizer()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_log or control.should_training_stop:  # Its loggers get the step's row.
            self._engine.catch_up()
        self._forward_requests(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saving:
            self._saving.epoch_ends()
        self._engine.stopwatch.enter("idle")
        is_cut_short = control.should_training_stop and self._engine.clock.batch_in_epoch
        if not is_cut_short:
            self._engine.end_epoch()
        self._forward_requests(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._engine.run.host.has_weights_of_step = state.best_global_step

    # The wrapped methods

    def _around_train(
        self,
        train: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._has_begun = False
        with self._closing():
            is_trial = kwargs.get("trial", args[0] if args else None) is not None
            self._resuming = Resuming(
                self._trainer, self._attachment, resume_from_checkpoint, is_trial=is_trial
            )
            checkpoint = self._resuming.checkpoint
            args = (checkpoint, *args) if args or checkpoint is not None else ()
            result = train(*args, **kwargs)
        if not self._has_begun:
            warn(f"{type(self._trainer).__name__}.train() called no hook, so nothing was watched")
        return result

    def _begin_again(self) -> None:
        """End the launch that ran out of memory. The trainer has already prepared the next one."""
        attachment, resuming = self._attachment, self._resuming
        resumed = attachment.manager and attachment.manager.resumed
        self._close(SystemExit("the trainer began again"))
        given = resumed.folder if resumed else False
        self._resuming = Resuming(self._trainer, attachment, given, is_trial=False)
        if resuming:
            self._resuming.progress = resuming.progress
            if attachment.manager:
                resuming.progress.position.doubt = attachment.manager.doubt

    def _end_at_once(self, *args: Any, **kwargs: Any) -> tuple[list[Any], None]:
        self._trainer.control.should_training_stop = True
        return [], None

    def _around_evaluation_loop(
        self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._engine.is_evaluating:
            self._engine.expect_evaluation_batches(
                len(dataloader) if has_length(dataloader) else None
            )
        return loop(dataloader, *args, **kwargs)

    def _around_step_end(self, on_step_end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._training.end()  # End the step before other callbacks can evaluate or log.
        return on_step_end(*args, **kwargs)

    def _around_evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._attachment.engine and self._engine.is_evaluating:
            return evaluate(*args, **kwargs)  # One of several evaluation sets.
        is_test = kwargs.get("metric_key_prefix") == "test"
        with self._stage("test" if is_test else "validation"):
            metrics = evaluate(*args, **kwargs)
            self._log_scores(metrics)
        return metrics

    def _around_predict(self, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._stage("predict"):
            output = predict(*args, **kwargs)
            self._log_scores(getattr(output, "metrics", None))
        return output

    def _around_prediction_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._engine.is_evaluating:
            return step(model, inputs, *args, **kwargs)
        if self._saving:
            self._saving.evaluation_batch_begins()
        self._engine.start_batch(inputs)
        result = step(model, inputs, *args, **kwargs)
        self._engine.end_batch()
        return result

    def _around_save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self._trainer.state
        self._wants_save = False
        with (
            self._engine.saving(),
            checkpoint.placed_in(state, self._attachment.state(state.global_step)),
        ):
            return save(*args, **kwargs)

    def _around_is_new_best(
        self, is_new_best: Callable[..., bool], *args: Any, **kwargs: Any
    ) -> bool:
        return is_new_best(*args, **kwargs) or self._wants_save

    # Helpers

    @property
    def _engine(self) -> Engine:
        return self._attachment.running

    @property
    def _training(self) -> Steps:
        assert self._steps is not None
        return self._steps

    @contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        if self._attachment.engine is None:
            with self._closing():
                step = self._trainer.state.global_step
                engine = self._attachment.start_evaluation(self._host(is_training=False)[1], step)
                self._watch_logs_and_evaluation()
                with engine.stage(stage):
                    yield
        else:
            with self._engine.stage(stage):
                yield
            self._forward_requests(self._trainer.control)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        has_saved = self._saving is not None and self._trainer.is_world_process_zero()
        self._steps, self._saving, self._resuming, self._wants_save = None, None, None, False
        self._attachment.close(self._trainer.state.global_step, error)
        if has_saved:
            links.remove_dangling(self._trainer.args.output_dir)

    def _host(self, *, is_training: bool) -> tuple[TorchBackend, Host]:
        trainer, lacks = self._trainer, support.lacks(self._trainer)
        backend = self._backend(sees_updates=is_training and "updates" not in lacks)
        native = NativeCheckpoints(self._ask_trainer_to_save)
        host = backend.host(
            support.NAME,
            advice=support.ADVICE,
            trainer=trainer,
            lacks=lacks,
            checkpoints=(self._attachment.manager or native) if is_training else None,
            packages=("transformers", "accelerate", *["deepspeed"] * trainer.is_deepspeed_enabled),
            objective=support.objective(trainer),
            count_batch=counts.correction_for(trainer, lambda: self._engine.clock.batch_in_epoch),
            draws_progress=any(map(prints, trainer.callback_handler.callbacks)),
        )
        return backend, host

    def _backend(self, *, sees_updates: bool) -> TorchBackend:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if sees_updates and trainer.is_deepspeed_enabled:
            return ZeroBackend(trainer.model_wrapped)
        optimizers = [internals.optimizer_of(trainer)] if sees_updates else []
        scales_loss = precision.is_active(accelerator.scaler)
        # The scaler never unscales the gradient of a parameter that the optimizer does not hold.
        strays = Parameters(trainer.model, optimizers, "model").unoptimized if scales_loss else []
        return TorchBackend(
            trainer.model,
            optimizers,
            scaler=accelerator.scaler,
            cover="optimized"
            if optimizers and any(each.requires_grad for each in strays)
            else "model",
            autocast=_AUTOCAST.get(accelerator.mixed_precision),
            device=trainer.args.device,
            data_parallel_size=internals.data_parallel_size(trainer),
            local_rank=accelerator.local_process_index,
            accumulates=trainer.args.gradient_accumulation_steps > 1,
            wrapped=trainer.model_wrapped,
        )

    def _follow(self, loader: Any, backend: TorchBackend) -> None:
        trainer, source = self._trainer, source_of(loader)
        backend.samples.loader = lambda: source
        backend.samples.tokenizer = lambda: tokenizer_of(trainer, trainer.data_collator)
        note_indices(self._attachment.plan, source, self._running)

    def _watch_logs_and_evaluation(self) -> None:
        loggers = Loggers(self._trainer, self._attachment)
        self._running.wrap(self._trainer.callback_handler, "on_log", loggers.around_on_log)
        self._running.wrap(self._trainer, "evaluation_loop", self._around_evaluation_loop)
        self._running.wrap(self._trainer, "prediction_step", self._around_prediction_step)

    def _log_scores(self, metrics: Any) -> None:
        scores = {
            f"eval/{name.removeprefix('eval_')}": value
            for name, value in (metrics or {}).items()
            if isinstance(value, Real) and name not in ("epoch", "num_input_tokens_seen")
        }
        if self._attachment.relay:
            self._attachment.relay.logged_by_trainer.update(scores)
        self._engine.run.log(scores)

    def _forward_requests(self, control: Any) -> None:
        control.should_save |= self._wants_save
        control.should_training_stop |= self._engine.should_stop


def _position_in_epoch(
    step: int, batches_per_epoch: int | None, args: Any, progress: Progress
) -> dict[str, Any]:
    if progress.epoch is not None and progress.place:
        return {"epoch": progress.epoch, "batch_in_epoch": progress.place.done}
    if not batches_per_epoch:
        return {}
    accumulation = args.gradient_accumulation_steps
    epoch, updates = divmod(step, math.ceil(batches_per_epoch / accumulation))
    return {
        "epoch": epoch,
        "batch_in_epoch": 0 if args.ignore_data_skip else updates * accumulation,
    }
