"""The private parts of `transformers.Trainer` that this adapter depends on."""

from typing import Any

import transformers.trainer
from torch import nn

from stepwatch.hosts.common.prepared import plain_optimizer

MEASURE = "_get_grad_norm"
"""Unscales and measures the gradients even if they are not clipped. Not in 4.x."""

BEFORE_CLIPPING = ("_inner_training_loop", "_run_epoch", "_clip_grad_norm", MEASURE)
"""A subclass that overrides one of these may edit the gradients, or clip in a way of its own."""

PREPARE_INPUTS = "_prepare_inputs"
"""Moves a batch to the device. TRL's online trainers generate their samples in it."""

SAVE = "_save_checkpoint"
"""Writes a checkpoint. The `on_save` hook comes only afterwards."""

IS_NEW_BEST = "_determine_best_metric"
"""With `save_strategy="best"`, its result overrides a request to save."""

AFTER_STEP = "_maybe_log_save_evaluate"
"""Runs after each step and each epoch. No hook comes after it."""

EVALUATE = "_evaluate"
"""Evaluates during training, and also steps a scheduler that follows a metric."""

OUTPUT_DIR = "_get_output_dir"
"""Returns the folder that a checkpoint is saved in."""

SAVE_MODEL = "_save"
"""Writes a plain module's weights with safetensors, which rejects torchao tensors."""

LOAD_BEST = "_load_best_model"
"""Loads the best checkpoint, which must be a local folder."""

INIT_STATE = "_init_training_state"
"""Loads `trainer_state.json`, and returns the epoch and the batch to continue at. Not in 4.x."""

LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
"""Loads their state over the values that the arguments ask for."""

FOR_TRAINING = ("get_batch_samples", "get_total_train_batch_size", SAVE, IS_NEW_BEST, SAVE_MODEL)
FOR_CHECKPOINTS = (
    *("set_initial_training_values", AFTER_STEP, EVALUATE),
    *(OUTPUT_DIR, LOAD_BEST, LOAD_OPTIMIZER),
)


def optimizer_of(trainer: Any) -> Any:
    optimizer = plain_optimizer(trainer.optimizer)
    is_zero = type(optimizer).__module__.startswith("deepspeed.runtime.zero")
    return optimizer.optimizer if is_zero else optimizer


def skipping_of(trainer: Any) -> tuple[Any, str]:
    """Return the owner and the name of the function that skips an epoch's batches on a resume."""
    if hasattr(trainer, "get_resumed_dataloader"):
        return trainer, "get_resumed_dataloader"
    return transformers.trainer, "skip_first_batches"


def model_of(trainer: Any) -> nn.Module:
    """A search drops the model after each trial."""
    return nn.Module() if trainer.model is None else trainer.model


def data_parallel_size(trainer: Any) -> int:
    per_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(trainer.args) // per_rank))


def save_weights(trainer: Any, folder: str) -> None:
    """Save only the model. Without `_internal_call`, this would also push to the Hub."""
    trainer.save_model(folder, _internal_call=True)
