"""The private parts of `transformers.Trainer` that this adapter depends on."""

from typing import Any

from torch import nn

from stepwatch.utils.imports import is_instance

CLIP = "_clip_grad_norm"
"""Unscales and clips the gradients. No hook runs between the last backward pass and this method."""

MEASURE = "_get_grad_norm"
"""Computes the gradient norm for the trainer's log, even when nothing is clipped."""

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
"""Loads `trainer_state.json`, and returns the epoch and the batch to continue at."""

LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
"""Loads their state over the values that the arguments ask for."""


def optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def model_of(trainer: Any) -> nn.Module:
    """A search drops the model after each trial."""
    return nn.Module() if trainer.model is None else trainer.model


def unwrapped(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def source_of(loader: Any) -> Any:
    """Return the loader whose batches this rank gets as they are. A dispatcher splits them."""
    is_split = is_instance(loader, "accelerate.data_loader", "DataLoaderDispatcher")
    return None if is_split else unwrapped(loader)


def data_parallel_size(trainer: Any) -> int:
    per_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(trainer.args) // per_rank))


def save_weights(trainer: Any, folder: str) -> None:
    """Save only the model. Without `_internal_call`, this would also push to the Hub."""
    trainer.save_model(folder, _internal_call=True)
